"""Checks at load that a model, driven our way, computes what it does by itself."""

from typing import Any

import torch

from accel.runtime.models.layers import Layers

PLAIN_LAYERS = {"full_attention", "sliding_attention", "attention", "global", "local"}
MAX_ERRORS = {2: 0.1, 4: 2e-3, 8: 2e-3}  # relative, by the dtype's bytes


def probe_ids(vocabulary: int) -> list[list[int]]:
    """Two sequences, the same every time."""
    ids = torch.randint(vocabulary // 8, vocabulary // 2 + 1, (19,), generator=torch.Generator())
    return [ids[:11].tolist(), ids[11:].tolist()]


def check_config(layers: Layers, config: Any) -> None:
    """Refuses features whose effect shows only in sequences longer than the probe."""
    rope = getattr(config, "rope_parameters", None) or {}
    kinds = {part.get("rope_type") for part in (rope, *rope.values()) if isinstance(part, dict)}
    if changing := kinds & {"longrope", "dynamic"}:
        raise layers.refusal(f"its {changing.pop()} rotary depends on the batch's longest sequence")
    listed = set(getattr(config, "layer_types", None) or ())
    if getattr(config, "attention_chunk_size", None):
        listed.add("chunked_attention")
    if unfit := listed - PLAIN_LAYERS:
        raise layers.refusal(f"it has {min(unfit)} layers")
    if getattr(config, "attn_temperature_tuning", False):
        raise layers.refusal("its attn_temperature_tuning ignores position_ids")
    window = getattr(config, "sliding_window", None)
    is_windowed = window and window < max_length(config) and listed != {"full_attention"}
    if is_windowed and not any(spec.window for spec in layers.specs):
        raise layers.refusal("its sliding window is only in its masks")


def max_length(config: Any) -> int:
    return int(getattr(config, "max_position_embeddings", None) or 2048)


def error_of(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The error over its limit. It is a median, as rounding may route tokens to other experts."""
    errors = (actual.float() - expected.float()).norm(dim=-1) / expected.float().norm(dim=-1)
    return float(errors.nan_to_num(torch.inf).median()) / MAX_ERRORS[expected.dtype.itemsize]


def check_match(layers: Layers, actual: torch.Tensor, expected: torch.Tensor) -> None:
    if error_of(actual, expected) > 1:
        raise layers.refusal("a packed probe does not match the plain model")

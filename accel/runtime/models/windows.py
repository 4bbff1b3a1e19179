"""The exact width of a bidirectional sliding window.

Models disagree on whether the width that they pass to attention includes its last key. Their
masks always say, and a probe is too short to show it.
"""

import dataclasses
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from accel.runtime.models.layers import NAME, Layers, on_device

MASKED_NAME = f"{NAME}_masked"


def follow_masks(layers: Layers, model: Any, token: int, max_len: int) -> None:
    """Corrects `layers.specs`, from one pass that is just longer than the widest window."""
    widths = [s.window for s in layers.specs if s.window and not s.is_causal and s.window < max_len]
    if not widths:
        return
    length, seen = min(max(widths) + 2, max_len), []

    def count_keys(module: Any, q: Any, k: Any, v: Any, options: dict[str, Any]) -> torch.Tensor:
        mask = options["attention_mask"]
        seen.append([length] * 2 if mask is None else mask[0, 0, [0, -1]].sum(-1).tolist())
        return q.new_zeros(*q.shape[:2], v.shape[2])

    AttentionInterface.register(MASKED_NAME, AttentionInterface()[NAME])
    AttentionMaskInterface.register(MASKED_NAME, masking_utils.sdpa_mask)
    model.set_attn_implementation(MASKED_NAME)
    with layers.serving(count_keys), layers.probing():
        model(input_ids=on_device([[token] * length], model.device))
    model.set_attn_implementation(NAME)
    for i, (spec, (ahead, behind)) in enumerate(zip(layers.specs, seen, strict=True)):
        if spec.window in widths and not spec.is_causal:
            if ahead != behind or ahead == length < max_len:
                raise layers.refusal("its masks and its sliding window disagree")
            layers.specs[i] = dataclasses.replace(spec, window=ahead)

"""accel's layers in a model that vLLM has made, and the groups of them that share a block table."""

from collections.abc import Iterable
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.v1.attention.backend import AttentionCGSupport

import accel
from accel.attn.spec import Layout
from accel.integrations.vllm import support
from accel.integrations.vllm.layer import AccelLayer
from accel.integrations.vllm.plans import Planner

logger = init_logger("vllm.accel")  # among vLLM's own lines


def planner(
    kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
) -> Planner:
    all_specs = _layer_specs(vllm_config, kv_cache_spec)
    specs = {name: all_specs[name] for name in layer_names}
    announce([*map(support.without_spans, specs.values()), *specs.values()])
    return Planner(specs, device)


def graph_support(vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
    """vLLM takes the least of all groups' answers, so this answers for all layers."""
    specs = set(_layer_specs(vllm_config, kv_cache_spec).values())
    if not all(support.supports_capture(support.without_spans(spec)) for spec in specs):
        return AttentionCGSupport.NEVER
    # A prompt's spans, and the expansion of its latent keys, are planned on the host.
    if any(spec.has_spans or (spec.latent and not spec.has_key_indices) for spec in specs):
        return AttentionCGSupport.UNIFORM_BATCH
    return AttentionCGSupport.ALWAYS


def announce(specs: Iterable[accel.AttentionSpec]) -> None:
    for spec in dict.fromkeys(specs):
        verdict = accel.current_platform.explain(spec, on_device=spec.layout is Layout.PAGED)
        if not verdict.chosen:
            raise accel.UnsupportedError(f"accel cannot serve {spec}: {support.why_not(spec)}")
        logger.info_once("accel runs %s for %s", verdict.chosen, str(spec))


def _layer_specs(vllm_config: Any, kv_cache_spec: Any) -> dict[str, accel.AttentionSpec]:
    """Of all the layers that accel serves, with this group's block size."""
    return {
        name: layer.impl.spec_in(layer, kv_cache_spec.block_size)
        for name, layer in vllm_config.compilation_config.static_forward_context.items()
        if isinstance(getattr(layer, "impl", None), AccelLayer)
    }

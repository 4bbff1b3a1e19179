"""vLLM's metadata builder: one for each group of layers that share a block table."""

from dataclasses import replace
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

import accel
from accel.attn.spec import Layout
from accel.integrations.vllm import support
from accel.integrations.vllm.impl import AccelImpl
from accel.integrations.vllm.plans import AccelMetadata, Planner

logger = init_logger("vllm.accel")  # among vLLM's own lines


class AccelBuilder(AttentionMetadataBuilder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        specs = _layer_specs(vllm_config, kv_cache_spec)
        self._planner = Planner({name: specs[name] for name in layer_names}, device)
        self.supports_draft_decode_metadata_update = self._planner.plans_on_device
        for backend in self._planner.backends:
            is_paged = backend.spec.layout is Layout.PAGED
            name = accel.current_platform.explain(backend.spec, on_device=is_paged).chosen
            logger.info_once("accel runs %s for %s", name, str(backend.spec))

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        """vLLM takes the least of all groups' answers, so this answers for all layers."""
        specs = set(_layer_specs(vllm_config, kv_cache_spec).values())
        can_capture = all(map(support.supports_capture, specs))
        return AttentionCGSupport.ALWAYS if can_capture else AttentionCGSupport.NEVER

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> AccelMetadata:
        """The first and last are hints of speed; our kernels find shared prefixes themselves."""
        return self._planner.plan(common_attn_metadata)

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> AccelMetadata:
        metadata = self.build(0, common_attn_metadata)  # vLLM's subclasses change the step there
        self._planner.keep(metadata)
        return metadata

    def update_draft_decode_metadata(self, metadata: AccelMetadata) -> None:
        metadata.invalidate()


def _layer_specs(vllm_config: Any, kv_cache_spec: Any) -> dict[str, accel.AttentionSpec]:
    """Of all the layers that accel serves, with this group's block size."""
    specs = {}
    for name, layer in vllm_config.compilation_config.static_forward_context.items():
        if isinstance(impl := getattr(layer, "impl", None), AccelImpl):
            block_size = kv_cache_spec.block_size if impl.spec.layout is Layout.PAGED else None
            specs[name] = replace(
                impl.spec, block_size=block_size, value_head_size=layer.head_size_v
            )
    return specs

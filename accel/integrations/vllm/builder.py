"""vLLM's metadata builder: one for each group of layers that share a block table."""

from typing import Any

import torch
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder

from accel.integrations.vllm import groups
from accel.integrations.vllm.metadata import AccelMetadata


class AccelBuilder(AttentionMetadataBuilder):
    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._planner = groups.planner(kv_cache_spec, layer_names, vllm_config, device)
        self.supports_draft_decode_metadata_update = self._planner.plans_on_device

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        return groups.graph_support(vllm_config, kv_cache_spec)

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

"""vLLM's sparse MLA. Each query, in a prompt too, reads the keys that the indexer picked."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.model_executor.layers.attention.sparse_mla_attention import SharedTopkIndicesBuffer
from vllm.v1.attention.backend import MLAAttentionImpl

from accel.integrations.vllm.builder import AccelBuilder
from accel.integrations.vllm.layer import AccelLayer
from accel.integrations.vllm.metadata import AccelMetadata
from accel.integrations.vllm.mla import Query, joined, latent_spec


@dataclass
class AccelSparseMetadata(AccelMetadata):
    """With what vLLM's layer reads to find that no request is to be expanded."""

    num_decodes: int = 0
    num_decode_tokens: int = 0
    num_prefills: int = 0
    prefill: None = None
    shardq: None = None


class AccelSparseBuilder(AccelBuilder):
    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> AccelSparseMetadata:
        step = super().build(common_prefix_len, common_attn_metadata, fast_build)
        count, tokens = common_attn_metadata.num_reqs, step.num_actual_tokens
        return AccelSparseMetadata(**vars(step), num_decodes=count, num_decode_tokens=tokens)


class AccelSparseImpl(AccelLayer, MLAAttentionImpl, SharedTopkIndicesBuffer):
    is_sparse = True
    supports_dense_mha_prefill = supports_pcp = False

    def __init__(
        self,
        topk_indices_buffer: torch.Tensor | None,
        index_group_builder: Any = None,  # lets layers share their slots; accel reads positions
        **arguments: Any,
    ) -> None:
        self.spec, self._caches = replace(latent_spec(**arguments), has_key_indices=True), {}
        self.init_topk_indices_buffer(arguments.get("indexer"), topk_indices_buffer)
        for name in ("num_heads", "num_kv_heads", "head_size", "scale", "kv_cache_dtype"):
            setattr(self, name, arguments[name])  # vLLM reads these

    def record_logical_topk_ready(self) -> None:
        """vLLM calls it for backends that turn the indices into slots on another stream."""

    def forward_mqa(
        self, q: Query, kv_cache: torch.Tensor, attn_metadata: AccelMetadata, layer: Any
    ) -> tuple[torch.Tensor, None]:
        q, cache = joined(q), self._cache(layer, layer.kv_cache)
        picks = self.topk_indices_buffer[: len(q)]
        return attn_metadata.attend(layer.layer_name, q, None, None, cache, key_indices=picks), None

"""vLLM's latent attention (MLA). Short queries read the latent cache, and long ones expand it."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport

import accel
from accel.integrations.vllm import groups, support
from accel.integrations.vllm.layer import AccelLayer, refuse_unknown
from accel.integrations.vllm.metadata import AccelMetadata
from accel.integrations.vllm.mla_prefill import AccelPrefill

SHAPE = ("q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "qk_head_dim", "v_head_dim")
Query = torch.Tensor | tuple[torch.Tensor, torch.Tensor]  # or its latent and rotary parts


@dataclass
class AccelMLAMetadata(MLACommonMetadata):
    decodes: AccelMetadata | None = None  # the first `num_decodes` requests


class AccelMLABuilder(MLACommonMetadataBuilder):
    query_len_support = QueryLenSupport.VARLEN
    reorder_batch_threshold = 128  # about where expanding a key costs what wider products do
    supports_non_causal_multi_token_decode = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, AccelMLAMetadata)
        self._planner = groups.planner(kv_cache_spec, layer_names, vllm_config, device)
        if vllm_config.attention_config.mla_prefill_backend is None:
            layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
            self._prefill_backend = AccelPrefill(layer, vllm_config, device)

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, kv_cache_spec: Any) -> AttentionCGSupport:
        return groups.graph_support(vllm_config, kv_cache_spec)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> AccelMLAMetadata:
        metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        if count := metadata.num_decodes:
            tokens = metadata.num_decode_tokens
            step = common_attn_metadata.replace(num_reqs=count, num_actual_tokens=tokens)
            metadata.decodes = self._planner.plan(step)
        return metadata

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> AccelMLAMetadata:
        metadata = super().build_for_cudagraph_capture(common_attn_metadata)
        self._planner.keep(metadata.decodes)
        return metadata


class AccelMLAImpl(AccelLayer, MLACommonImpl):
    supports_pcp = False

    def __init__(self, **arguments: Any) -> None:
        self.spec, self._caches = latent_spec(**arguments), {}
        super().__init__(**arguments)
        self.supports_quant_query_input = False

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        *scaling: Any,
        **named_scaling: Any,
    ) -> None:
        tensors = kv_c_normed, k_pe, kv_cache, slot_mapping
        if not kv_cache.is_cpu:  # vLLM's kernel joins the two parts as it writes them
            super().do_kv_cache_update(*tensors, *scaling, **named_scaling)
        elif kv_cache.numel():
            keys = torch.cat([kv_c_normed[:, None], k_pe], -1)[: len(slot_mapping)]
            self._cache(None, kv_cache).write(keys, None, slot_mapping)

    def forward_mqa(
        self, q: Query, kv_cache: torch.Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[torch.Tensor, None]:
        cache = self._cache(layer, layer.kv_cache)  # `kv_cache` may be a new view of it
        return attn_metadata.decodes.attend(layer.layer_name, joined(q), None, None, cache), None


def latent_spec(
    num_heads: int,
    head_size: int,
    scale: float,
    num_kv_heads: int,
    kv_cache_dtype: str,
    attn_type: str,
    kv_lora_rank: int,
    kv_b_proj: Any,
    indexer: Any = None,
    **others: Any,
) -> accel.AttentionSpec:
    """Takes the arguments of vLLM's `MLAAttentionImpl`."""
    refuse_unknown(**{name: value for name, value in others.items() if name not in SHAPE})
    dtype = torch.get_default_dtype()
    return support.layer_spec(
        attn_type,
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_size=head_size,
        value_head_size=kv_lora_rank,
        dtype=dtype,
        scale=scale,
        kv_dtype=support.kv_dtype(kv_cache_dtype, dtype),
        latent=True,
    )


def joined(q: Query) -> torch.Tensor:
    return torch.cat(q, -1) if isinstance(q, tuple) else q

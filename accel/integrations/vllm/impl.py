"""One of vLLM's attention layers."""

from dataclasses import replace
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionImpl

import accel
from accel.integrations.vllm import support
from accel.integrations.vllm.layer import AccelLayer, refuse_unknown
from accel.integrations.vllm.metadata import AccelMetadata


class AccelImpl(AccelLayer, AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **others: Any,
    ) -> None:
        dtype = torch.get_default_dtype()  # vLLM sets it to the model's while it makes the layers
        refuse_unknown(**others)
        self.spec = support.layer_spec(
            attn_type,
            num_heads=num_heads,
            num_kv_heads=num_kv_heads,
            head_size=head_size,
            dtype=dtype,
            scale=scale,
            window=sliding_window,
            softcap=logits_soft_cap or None,
            has_sinks=sinks is not None,
            has_alibi=alibi_slopes is not None,
        )
        if self.is_paged:
            self.spec = replace(self.spec, kv_dtype=support.kv_dtype(kv_cache_dtype, dtype))
        # vLLM reads these.
        self.num_heads, self.num_kv_heads = num_heads, self.spec.num_kv_heads
        self.head_size, self.scale, self.sinks = head_size, scale, sinks
        self.attn_type, self.kv_cache_dtype = attn_type, kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name

        self._caches = {}
        self._slopes = None
        if alibi_slopes is not None:  # the default device is the model's too
            self._slopes = torch.tensor(alibi_slopes, dtype=torch.float32)

    def spec_in(self, layer: Any, block_size: int) -> accel.AttentionSpec:
        has_spans = bool(layer.use_mm_prefix) and self.spec.is_causal
        return replace(
            super().spec_in(layer, block_size),
            value_head_size=layer.head_size_v,
            has_spans=has_spans,
            window_in_spans=has_spans and layer.mm_prefix_clamp_sliding_window,
        )

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if not self.is_paged or not kv_cache.numel():  # there is none yet while vLLM profiles
            return
        if key.shape[0] != slot_mapping.shape[0]:  # either may be padded
            rows = min(key.shape[0], slot_mapping.shape[0])
            key, value, slot_mapping = key[:rows], value[:rows], slot_mapping[:rows]
        self._cache(layer, kv_cache).write(key, value, slot_mapping)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: AccelMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise accel.UnsupportedError("accel's vLLM backend does not quantise its output")
        if attn_metadata is None:  # vLLM is profiling its memory
            return output.zero_()
        rows = attn_metadata.num_actual_tokens
        q, out = (query, output) if query.shape[0] == rows else (query[:rows], output[:rows])
        if self.is_paged:
            keys: tuple[Any, ...] = None, None, self._cache(layer, kv_cache)
        else:
            keys = key[:rows], value[:rows]
        attn_metadata.attend(
            layer.layer_name, q, *keys, sinks=self.sinks, alibi_slopes=self._slopes, out=out
        )
        return output

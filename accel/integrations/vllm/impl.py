"""One of vLLM's attention layers."""

import weakref
from typing import Any

import torch
from vllm.v1.attention.backend import AttentionImpl

import accel
from accel.attn.spec import Layout
from accel.integrations.vllm import support
from accel.integrations.vllm.plans import AccelMetadata


class AccelImpl(AttentionImpl):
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
        if alibi_slopes is not None:
            raise accel.UnsupportedError("accel's vLLM backend has no ALiBi")
        if kv_cache_dtype != "auto" and support.CACHE_DTYPES.get(kv_cache_dtype) != dtype:
            raise accel.UnsupportedError(
                f"accel's vLLM backend keeps the cache in the model's {dtype}, not in "
                f"{kv_cache_dtype}; leave out --kv-cache-dtype"
            )
        if given := [name for name, value in others.items() if value is not None]:
            raise accel.UnsupportedError(f"accel's vLLM backend does not know {', '.join(given)}")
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
        )
        # vLLM reads these.
        self.num_heads, self.num_kv_heads = num_heads, self.spec.num_kv_heads
        self.head_size, self.scale, self.sinks = head_size, scale, sinks
        self.attn_type, self.kv_cache_dtype = attn_type, kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name

        self._is_paged = self.spec.layout is Layout.PAGED
        self._caches: dict[int, accel.KVCache] = {}

    def do_kv_cache_update(
        self,
        layer: Any,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        if not self._is_paged or not kv_cache.numel():  # there is none yet while vLLM profiles
            return
        if key.shape[0] != slot_mapping.shape[0]:  # either may be padded
            rows = min(key.shape[0], slot_mapping.shape[0])
            key, value, slot_mapping = key[:rows], value[:rows], slot_mapping[:rows]
        self._cache(kv_cache).write(key, value, slot_mapping)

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
        plan, rows = attn_metadata.plan_for(layer.layer_name), attn_metadata.num_actual_tokens
        q, out = (query, output) if query.shape[0] == rows else (query[:rows], output[:rows])
        if self._is_paged:
            plan.run(q, None, None, self._cache(kv_cache), sinks=self.sinks, out=out)
        else:
            plan.run(q, key[:rows], value[:rows], sinks=self.sinks, out=out)
        return output

    def _cache(self, kv_cache: torch.Tensor) -> accel.KVCache:
        """Views of `[blocks, kv_heads, block_size, 2 * size]`, for as long as vLLM keeps that."""
        if (cache := self._caches.get(id(kv_cache))) is None:
            keys, values = kv_cache.detach().transpose(1, 2).tensor_split([self.head_size], -1)
            cache = self._caches[id(kv_cache)] = accel.KVCache(keys, values)
            weakref.finalize(kv_cache, self._caches.pop, id(kv_cache))
        return cache

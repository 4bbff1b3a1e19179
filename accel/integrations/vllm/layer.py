"""What accel's implementations of vLLM's layers have in common."""

import weakref
from dataclasses import replace
from typing import Any

import torch

import accel
from accel.attn.spec import Layout


class AccelLayer:
    """`layer` is vLLM's module, which holds this as its `impl`."""

    spec: accel.AttentionSpec
    _caches: dict[int, accel.KVCache]

    def spec_in(self, layer: Any, block_size: int) -> accel.AttentionSpec:
        """With what vLLM settles only after it has made the implementation."""
        return replace(self.spec, block_size=block_size) if self.is_paged else self.spec

    @property
    def is_paged(self) -> bool:
        return self.spec.layout is Layout.PAGED

    def _cache(self, layer: Any, kv_cache: torch.Tensor) -> accel.KVCache:
        """Views of vLLM's tensor, for as long as vLLM keeps that."""
        if (cache := self._caches.get(id(kv_cache))) is None:
            stored, scales = kv_cache.detach(), []
            if self.spec.kv_dtype:  # vLLM keeps it as bytes
                stored = stored.view(self.spec.kv_dtype)
                scales = [layer._k_scale] if self.spec.latent else [layer._k_scale, layer._v_scale]
            cache = self._caches[id(kv_cache)] = accel.KVCache(*self._stores(stored), *scales)
            weakref.finalize(kv_cache, self._caches.pop, id(kv_cache))
        return cache

    def _stores(self, stored: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        if self.spec.latent:  # [blocks, block_size, size]
            return stored.unsqueeze(2), None
        # [blocks, kv_heads, block_size, 2 * size]
        keys, values = stored.transpose(1, 2).tensor_split([self.spec.head_size], -1)
        return keys, values


def refuse_unknown(**arguments: Any) -> None:
    if given := [name for name, value in arguments.items() if value is not None]:
        raise accel.UnsupportedError(f"accel's vLLM backend does not know {', '.join(given)}")

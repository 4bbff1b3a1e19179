"""Cache writes in few launches, and within the range of the card's fp8."""

from functools import partial

import numpy as np
import torch

from accel import KVCache
from accel.plugin import (
    CacheWriter,
    Feature,
    Ints,
    quantize,
    register_cache_writer,
    reshape_and_cache,
    settings,
    to_device,
)
from accel_hpu.device.graphs import Compiled, plain_mode

CACHE_FEATURES = Feature.FP8_CACHE, Feature.INT8_CACHE, Feature.LATENT
FP8 = torch.float8_e4m3fn
GAUDI2_FP8_MAX = 240.0  # it reads the bits of 256 to 448 as infinity or NaN
Tensor = torch.Tensor


class Writes:
    """The `CacheWriter`s of one kind of card."""

    def __init__(self, device_name: str, is_lazy: bool) -> None:
        self._is_gaudi2 = device_name.upper().startswith("GAUDI2")
        self._quantize = Compiled(quantize_rows, is_lazy)

    def register(self, device_type: str) -> None:
        """So that `cache.write`, and every backend, keeps to the card's range."""

        def find(cache: KVCache) -> CacheWriter | None:
            is_on_card = cache.key.device.type == "hpu" or settings.simulated()[0] == "hpu"
            return self._write if is_on_card and cache.key.dtype is FP8 else None

        register_cache_writer(device_type, find, CACHE_FEATURES)

    def planned(self, slots: Ints, device: torch.device) -> CacheWriter:
        """For slots that the host knows, so that no operator has to find the padding."""
        kept = slots >= 0
        # Dropping rows would change the shape, so a skipped row repeats the first kept one.
        rows = np.where(kept, np.arange(len(slots)), kept.argmax())
        sources, targets = to_device(rows, device), to_device(slots[rows].clip(min=0), device)
        return partial(self._write_planned, sources, targets, not kept.any())

    def _write(self, cache: KVCache, k: Tensor, v: Tensor | None, slots: Tensor) -> None:
        rows = [k] if v is None else [k, v]
        if scales := _scales_of(cache):
            rows = quantize_rows(rows, scales, cache.key.dtype, self._is_gaudi2)
        reshape_and_cache(cache, rows[0], None if v is None else rows[1], slots)

    def _write_planned(
        self,
        sources: Tensor,
        targets: Tensor,
        writes_nothing: bool,
        cache: KVCache,
        k: Tensor,
        v: Tensor | None,
        slots: Tensor,
    ) -> None:
        stores = [cache.key] if v is None else [cache.key, cache.value]
        if not all(store.is_contiguous() for store in stores):
            self._write(cache, k, v, slots)
            return
        with plain_mode():
            rows = [each.index_select(0, sources) for each in (k, v) if each is not None]
            if scales := _scales_of(cache):
                rows = self._quantize(rows, scales, cache.key.dtype, self._is_gaudi2)
        with torch.inference_mode():  # which may write to tensors made inside it or outside
            for store, new in zip(stores, rows, strict=True):
                flat, written = _bits(store).flatten(0, 1), _bits(new)
                if writes_nothing:  # a warm-up must compile the write, so it rewrites one slot
                    written = flat.index_select(0, targets)
                flat.index_copy_(0, targets, written)


def quantize_rows(
    rows: list[Tensor], scales: list[Tensor], dtype: torch.dtype, is_gaudi2: bool
) -> list[Tensor]:
    if is_gaudi2 and dtype is FP8:
        limits = [GAUDI2_FP8_MAX * scale.detach().abs().reshape(-1, 1) for scale in scales]
        rows = [x.clamp(-limit, limit) for x, limit in zip(rows, limits, strict=True)]
    return [quantize(x, scale, dtype) for x, scale in zip(rows, scales, strict=True)]


def _scales_of(cache: KVCache) -> list[Tensor]:
    return [scale for scale in (cache.key_scale, cache.value_scale) if scale is not None]


def _bits(tensor: Tensor) -> Tensor:
    return tensor.view(torch.int8) if tensor.dtype is FP8 else tensor

"""Cache writes in few operators, and within the range of the card's fp8."""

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

CACHE_FEATURES = Feature.FP8_CACHE, Feature.INT8_CACHE, Feature.LATENT
GAUDI2_FP8_MAX = 240.0  # it reads the bits of 256 to 448 as infinity or NaN


def has_narrow_fp8(device_name: str) -> bool:
    return device_name.upper().startswith("GAUDI2")


class PlannedWrite:
    """A `CacheWriter` for slots that the host knows, so no operator has to find the padding."""

    def __init__(self, slots: Ints, device: torch.device, is_narrow: bool) -> None:
        kept = slots >= 0
        self._is_narrow, self._writes_nothing = is_narrow, not kept.any()
        # Dropping rows would change the shape, so a skipped row repeats the first kept one.
        rows = np.where(kept, np.arange(len(slots)), kept.argmax())
        self._rows, self._slots = to_device(rows, device), to_device(slots[rows].clip(0), device)

    def __call__(
        self, cache: KVCache, k: torch.Tensor, v: torch.Tensor | None, slots: torch.Tensor
    ) -> None:
        """`slots` are those that it was made with, on the device."""
        stores = [cache.key] if v is None else [cache.key, cache.value]
        if not all(store.is_contiguous() for store in stores):
            (write_narrow if self._is_narrow else reshape_and_cache)(cache, k, v, slots)
            return
        with torch.inference_mode():
            for store, rows in zip(stores, _as_stored(cache, k, v, self._is_narrow), strict=True):
                flat, rows = _bits(store).flatten(0, 1), _bits(rows).index_select(0, self._rows)
                if self._writes_nothing:  # a warm-up must still compile the write
                    rows = flat.index_select(0, self._slots)
                flat.index_copy_(0, self._slots, rows)


def write_narrow(
    cache: KVCache, k: torch.Tensor, v: torch.Tensor | None, slots: torch.Tensor
) -> None:
    """The `CacheWriter` of Gaudi 2, on which fp8 saturates at 240."""
    key, *value = _as_stored(cache, k, v, is_narrow=True)
    reshape_and_cache(cache, key, value[0] if value else None, slots)


def register_writer(device_type: str, device_name: str) -> None:
    """So that `cache.write` and every backend keep to the card's range."""

    def find(cache: KVCache) -> CacheWriter | None:
        is_on_card = cache.key.device.type == "hpu" or settings.simulated()[0] == "hpu"
        is_fp8 = cache.key.dtype is torch.float8_e4m3fn
        return write_narrow if is_on_card and is_fp8 and has_narrow_fp8(device_name) else None

    register_cache_writer(device_type, find, CACHE_FEATURES)


def _as_stored(
    cache: KVCache, k: torch.Tensor, v: torch.Tensor | None, is_narrow: bool
) -> list[torch.Tensor]:
    dtype, stored = cache.key.dtype, []
    for rows, scale in ((k, cache.key_scale), (v, cache.value_scale)):
        if rows is not None and scale is not None:
            if is_narrow and dtype is torch.float8_e4m3fn:
                limit = GAUDI2_FP8_MAX * scale.detach().abs().reshape(-1, 1)
                rows = rows.float().clamp(-limit, limit)
            rows = quantize(rows, scale, dtype)
        if rows is not None:
            stored.append(rows)
    return stored


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.int8) if tensor.dtype is torch.float8_e4m3fn else tensor

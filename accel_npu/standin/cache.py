"""The operators that write to a cache."""

import torch

from accel_npu.standin import device
from accel_npu.standin.atb import needs_nnal
from accel_npu.standin.operator import require, require_contiguous

Tensor = torch.Tensor


def npu_scatter_pa_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    cache_mode: str = "PA_NZ",
) -> None:
    require(cache_mode == "Norm", "a plain cache needs cache_mode='Norm'")
    require(device.current().has_cann(8, 5), "this release has no cache_mode")
    require(slot_mapping.dtype in (torch.int32, torch.int64), "slots must be int32 or int64")
    _write(key, value, key_cache, value_cache, slot_mapping)


@needs_nnal
def _npu_reshape_and_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_indices: Tensor
) -> None:
    require(slot_indices.dtype is torch.int32, "slots must be int32")
    _write(key, value, key_cache, value_cache, slot_indices)


@needs_nnal
def _npu_reshape_and_cache_siso(key: Tensor, key_cache: Tensor, slot_indices: Tensor) -> None:
    _npu_reshape_and_cache(key, key, key_cache, key_cache, slot_indices)


KERNELS = npu_scatter_pa_kv_cache, _npu_reshape_and_cache, _npu_reshape_and_cache_siso


@torch.inference_mode()
def _write(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    require_contiguous(key=key, value=value, key_cache=key_cache, value_cache=value_cache)
    is_kept = slots != -1
    kept = slots[is_kept].long()
    require(len(kept.unique()) == len(kept), "slots must differ")
    for rows, cache in ((key, key_cache), (value, value_cache)):
        require(cache.ndim == 4 and cache.dtype is rows.dtype, "caches are 4-D, in the rows' dtype")
        require(rows.shape == (len(slots), *cache.shape[2:]), "there must be one row per slot")
        inside = (kept >= 0) & (kept < len(cache) * cache.shape[1])
        require(inside.all(), "the device would write outside the cache")
    # Work that is captured does not run.
    if device.current().capture is None:
        key_cache.flatten(0, 1)[kept] = key[is_kept]
        value_cache.flatten(0, 1)[kept] = value[is_kept]

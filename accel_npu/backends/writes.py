"""The vendor's cache writes, which differ by release. They take int32 slots, and skip slot -1."""

from functools import partial

import torch

from accel import KVCache
from accel.plugin import HALF_DTYPES, CacheWriter, Feature, Machine, quantize, reshape_and_cache
from accel_npu.backends.base import is_plain
from accel_npu.device.machine import has_atb, has_cann, has_fused_operators
from accel_npu.device.vendor import torch_npu

FEATURES = Feature.INT8_CACHE, Feature.LATENT
ROW_ALIGNMENT = 32  # bytes, the unit of the chip's copies


def vendors_writer(machine: Machine, dtype: torch.dtype, is_latent: bool) -> CacheWriter | None:
    """For a contiguous cache that stores this dtype."""
    is_half = dtype in HALF_DTYPES
    if is_latent:
        return atb_write_latent if is_half and has_atb(machine) else None
    # CANN 9 is the first release seen to scatter into a cache that is not tiled.
    if (is_half or dtype is torch.int8) and has_cann(machine, (9, 0)):
        return scatter if has_fused_operators(machine) else None
    return atb_write if is_half and has_atb(machine) else None


def find_writer(machine: Machine, cache: KVCache) -> CacheWriter | None:
    """For `cache.write`, whose slots may be int64, or lie outside the cache."""
    form = cache.format
    sizes = form.head_size, form.value_head_size or 0
    if not is_plain(cache) or any(size * form.dtype.itemsize % ROW_ALIGNMENT for size in sizes):
        return None
    writer = vendors_writer(machine, form.dtype, form.is_latent)
    return writer and partial(_write_any_slots, writer)


def plans_writer(machine: Machine, dtype: torch.dtype, is_latent: bool) -> CacheWriter:
    return vendors_writer(machine, dtype, is_latent) or reshape_and_cache


@torch.inference_mode()  # which may write to tensors made inside it or outside
def scatter(cache: KVCache, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
    if cache.key_scale is not None and cache.value_scale is not None:
        k, v = quantize(k, cache.key_scale, torch.int8), quantize(v, cache.value_scale, torch.int8)
    torch_npu().npu_scatter_pa_kv_cache(
        k.contiguous(), v.contiguous(), cache.key, cache.value, slots, cache_mode="Norm"
    )


@torch.inference_mode()
def atb_write(cache: KVCache, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
    torch_npu()._npu_reshape_and_cache(
        key=k.contiguous(),
        value=v.contiguous(),
        key_cache=cache.key,
        value_cache=cache.value,
        slot_indices=slots,
    )


@torch.inference_mode()
def atb_write_latent(cache: KVCache, k: torch.Tensor, v: None, slots: torch.Tensor) -> None:
    torch_npu()._npu_reshape_and_cache_siso(
        key=k.contiguous(), key_cache=cache.key, slot_indices=slots
    )


def _write_any_slots(
    writer: CacheWriter,
    cache: KVCache,
    k: torch.Tensor,
    v: torch.Tensor | None,
    slots: torch.Tensor,
) -> None:
    is_outside = slots >= cache.num_blocks * cache.block_size
    writer(cache, k, v, slots.clamp(min=-1).masked_fill_(is_outside, -1).int())

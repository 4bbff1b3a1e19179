"""The vendor's cache writes, which differ by release. They take int32 slots, and skip slot -1."""

import torch

import accel
from accel.plugin import CacheWriter, Machine, reshape_and_cache
from accel_npu.device.machine import has_atb, has_cann
from accel_npu.device.vendor import torch_npu


def best_writer(machine: Machine) -> CacheWriter:
    if has_cann(machine, (9, 0)):  # the first release seen to take a cache that is not tiled
        return scatter
    return atb_reshape_and_cache if has_atb(machine) else reshape_and_cache


@torch.inference_mode()  # which may write to tensors made inside it or outside
def scatter(cache: accel.KVCache, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
    torch_npu().npu_scatter_pa_kv_cache(
        k.contiguous(), v.contiguous(), cache.key, cache.value, slots, cache_mode="Norm"
    )


@torch.inference_mode()
def atb_reshape_and_cache(
    cache: accel.KVCache, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor
) -> None:
    torch_npu()._npu_reshape_and_cache(
        key=k.contiguous(),
        value=v.contiguous(),
        key_cache=cache.key,
        value_cache=cache.value,
        slot_indices=slots,
    )

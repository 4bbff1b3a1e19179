"""The vendor's cache write, which differs by release."""

from collections.abc import Callable

import torch
from accel.attn.tensors import shares_memory

from accel.attn.cache import KVCache, store_rows
from accel.machine import Machine
from accel_npu.machine import ATB, ATB_CHIPS, has_cann
from accel_npu.vendor import torch_npu

# Takes the cache, k, v and their int32 slots, and skips slot -1.
Write = Callable[[KVCache, torch.Tensor, torch.Tensor, torch.Tensor], None]


def best_write(machine: Machine) -> Write:
    if has_cann(machine, (9, 0)):  # the first release seen to take a cache that is not tiled
        return scatter
    atb = machine.package(ATB)
    if atb and not atb.fault and any(chip.includes(machine.device_name) for chip in ATB_CHIPS):
        return reshape_and_cache
    return store_rows


def own_rows(rows: torch.Tensor, cache: KVCache) -> torch.Tensor:
    """Contiguous, and apart from the memory that is about to be written."""
    if shares_memory(rows, cache.key, cache.value):
        return rows.clone(memory_format=torch.contiguous_format)
    return rows.contiguous()


@torch.inference_mode()  # which may write to tensors made inside it or outside
def scatter(cache: KVCache, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
    torch_npu().npu_scatter_pa_kv_cache(
        own_rows(k, cache), own_rows(v, cache), cache.key, cache.value, slots, cache_mode="Norm"
    )


@torch.inference_mode()
def reshape_and_cache(
    cache: KVCache, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor
) -> None:
    torch_npu()._npu_reshape_and_cache(
        key=own_rows(k, cache),
        value=own_rows(v, cache),
        key_cache=cache.key,
        value_cache=cache.value,
        slot_indices=slots,
    )

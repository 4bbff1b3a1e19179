"""What every backend does differently on Ascend: its block size, and its plans' checks."""

from typing import Self

import torch

from accel.attn.automatic import AutomaticBackend
from accel.attn.backend import AttentionBackend
from accel.attn.batch import Batch, Capacity
from accel.attn.cache import KVCache
from accel.attn.kernel import Launch
from accel.attn.plan import Plan
from accel.attn.spec import AttentionSpec
from accel.errors import InvalidInputError, UnsupportedError
from accel.machine import Machine
from accel_npu.backends.graph import is_capturing, refuse_capture
from accel_npu.backends.pages import BLOCK_SIZE

MAX_CACHE_ELEMENTS = 2**31 - 1


class AscendPlan(Plan):
    def _launch_for(self, cache: KVCache | None) -> Launch:
        if cache is not None and not (_is_plain(cache.key) and _is_plain(cache.value)):
            cache._is_odd = True  # the core asks only for alignment
        try:
            launch = super()._launch_for(cache)
        except UnsupportedError as error:
            raise UnsupportedError(
                f"{error}. It reads contiguous caches of up to {MAX_CACHE_ELEMENTS} elements"
            ) from None
        if not getattr(launch, "can_be_captured", False) and is_capturing():
            refuse_capture(self.backend_name)
        return launch


class AscendBackend(AttentionBackend):
    def __init__(self, spec: AttentionSpec, device: torch.device, machine: Machine) -> None:
        super().__init__(spec, device, machine)
        self.block_size = spec.block_size or BLOCK_SIZE

    def plan(self, batch: Batch, capacity: Capacity | None = None) -> Plan:
        if capacity is not None and not isinstance(capacity, Capacity):
            raise InvalidInputError(f"capacity must be an accel.Capacity, got {capacity!r}")
        return AscendPlan(self, self._check(batch, capacity))


class AscendAutomaticBackend(AutomaticBackend, AscendBackend):
    @classmethod
    def like(cls, other: AutomaticBackend) -> Self:
        return cls(other.spec, other.device, other._machine, other._order, other._timings)


def _is_plain(store: torch.Tensor) -> bool:
    return store.is_contiguous() and store.numel() <= MAX_CACHE_ELEMENTS

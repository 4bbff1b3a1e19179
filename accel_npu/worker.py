"""The autoregressive worker on Ascend: decode steps are graphs, which each plan's update steers."""

from collections.abc import Sequence
from typing import Any

import accel
from accel.runtime import GraphedARWorker
from accel_npu.backends.base import MAX_CACHE_ELEMENTS
from accel_npu.backends.fia.call import MAX_SEQUENCES
from accel_npu.device.vendor import torch_npu


class NpuARWorker(GraphedARWorker):
    non_blocking_copies = True

    @property
    def device_module(self) -> Any:
        return torch_npu().npu

    def new_graph(self) -> Any:
        return self.device_module.NPUGraph()

    def can_capture(self, sequences: int, caches: Sequence[accel.KVCache]) -> bool:
        """Past these sizes attention takes several calls of FIA, and a graph can update one."""
        largest = max(cache.key.numel() for cache in caches)
        slots = min(cache.num_blocks * cache.block_size for cache in caches)  # padding needs keys
        return sequences <= min(MAX_SEQUENCES, slots) and largest <= MAX_CACHE_ELEMENTS

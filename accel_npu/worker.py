"""The autoregressive worker on Ascend: decode steps are graphs, which each plan's update steers."""

from collections.abc import Sequence
from typing import Any

import accel
from accel.runtime import GraphedARWorker
from accel_npu.backends.base import MAX_CACHE_ELEMENTS
from accel_npu.backends.fia.call import MAX_SEQUENCES
from accel_npu.device.vendor import torch_npu


class NpuARWorker(GraphedARWorker):
    @property
    def device_module(self) -> Any:
        return torch_npu().npu

    def new_graph(self) -> Any:
        return self.device_module.NPUGraph()

    def can_capture(self, sequences: int, caches: Sequence[accel.KVCache]) -> bool:
        """Past these sizes attention takes several calls of FIA, and a graph can update one."""
        largest = max(cache.key.numel() for cache in caches)
        return sequences <= MAX_SEQUENCES and largest <= MAX_CACHE_ELEMENTS

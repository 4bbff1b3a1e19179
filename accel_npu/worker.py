"""The autoregressive worker on Ascend: decode steps are graphs, which each plan's update steers."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from accel.errors import UnsupportedError
from accel.runtime import Request
from accel.runtime.graphs import GraphedARWorker, Replay, _Graph
from accel_npu.backends.base import MAX_CACHE_ELEMENTS
from accel_npu.backends.fia_call import MAX_SEQUENCES
from accel_npu.vendor import torch_npu

WAITING = {"item", "_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select"}


class NpuARWorker(GraphedARWorker):
    @cached_property
    def _pool_and_stream(self) -> tuple[Any, Any]:
        """All graphs share their memory, as only one runs at a time."""
        npu = torch_npu().npu
        return npu.graph_pool_handle(), npu.Stream(self.device)

    def step(self) -> list[tuple[Request, int]]:
        self.platform.set_device(self.device)  # a graph belongs to the current device
        return super().step()

    def _make_graph(self, size: int) -> _Graph | None:
        """Past these sizes attention is no longer one call of FIA, which alone can be updated."""
        largest = max(cache.key.numel() for cache in self._model.layers.caches if cache)
        if size > MAX_SEQUENCES or largest > MAX_CACHE_ELEMENTS:
            return None
        return super()._make_graph(size)

    def _capture(self, forward: Callable[[], torch.Tensor]) -> Replay | None:
        try:  # found out beforehand, as a capture that fails may leave its stream broken
            with _NoWaiting():
                forward()
        except UnsupportedError:
            return None
        npu = torch_npu().npu
        graph = npu.NPUGraph()
        with npu.graph(graph, *self._pool_and_stream):
            logits = forward()

        def replay() -> torch.Tensor:
            graph.replay()
            return logits

        return replay


class _NoWaiting(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ in WAITING:
            raise UnsupportedError(f"a capture cannot wait for {func}")
        return func(*args, **kwargs or {})

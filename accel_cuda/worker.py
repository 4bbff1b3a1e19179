"""The autoregressive worker on an NVIDIA GPU: decode steps are CUDA graphs."""

import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from accel.runtime import Request
from accel.runtime.graphs import GraphedARWorker, Replay
from accel.runtime.models.fusing import plain_linear
from accel_cuda.ops import one_row_linear


class CudaARWorker(GraphedARWorker):
    _reads_later = True

    @staticmethod
    def _linear(x: Any, weight: Any, bias: Any, residual: Any = None) -> Any:
        result = one_row_linear(x, weight, bias, residual)
        return plain_linear(x, weight, bias, residual) if result is None else result

    @cached_property
    def _pool_and_stream(self) -> tuple[Any, torch.cuda.Stream]:
        """All graphs share their memory, as only one runs at a time."""
        return torch.cuda.graph_pool_handle(), torch.cuda.Stream(self.device)

    def step(self) -> list[tuple[Request, int]]:
        with torch.cuda.device(self.device):  # a graph belongs to the current device
            return super().step()

    def _capture(self, forward: Callable[[], torch.Tensor]) -> Replay | None:
        if _waits_for_the_device(forward):
            return None
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, *self._pool_and_stream, capture_error_mode="thread_local"):
            logits = forward()

        def replay() -> torch.Tensor:
            graph.replay()
            return logits

        return replay


def _waits_for_the_device(forward: Callable[[], torch.Tensor]) -> bool:
    """Found out beforehand, as a capture that fails leaves torch's allocator broken."""
    usual = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            forward()
        finally:
            torch.cuda.set_sync_debug_mode(usual)
    return any("called a synchronizing" in str(warning.message) for warning in caught)

"""The autoregressive worker on an NVIDIA GPU: decode steps are CUDA graphs."""

from contextlib import AbstractContextManager
from typing import Any

import torch

from accel.runtime import GraphedARWorker
from accel_cuda.ops import one_row_linear


class CudaARWorker(GraphedARWorker):
    non_blocking_copies = True

    @staticmethod
    def linear(x: Any, weight: Any, bias: Any, residual: Any = None) -> Any:
        result = one_row_linear(x, weight, bias, residual)
        return GraphedARWorker.linear(x, weight, bias, residual) if result is None else result

    @property
    def device_module(self) -> Any:
        return torch.cuda

    def new_graph(self) -> Any:
        return torch.cuda.CUDAGraph()

    def capture(self, graph: Any, pool: Any, stream: Any) -> AbstractContextManager[Any]:
        """Other threads may go on using the GPU meanwhile."""
        return torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local")

    def device_guard(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device)

"""The private calls of torch that launches use. The public ones take microseconds each."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch


def _private(name: str) -> Any:
    """Not wrapped, as a launch makes several of these calls. A CPU build of torch has none."""
    return getattr(torch._C, name, None)


current_device: Callable[[], int] = _private("_cuda_getDevice")
# The raw handle of a device's current stream.
current_stream: Callable[[int], int] = _private("_cuda_getCurrentRawStream")
# Whether the current stream is being captured into a CUDA graph.
is_capturing: Callable[[], bool] = _private("_cuda_isCurrentStreamCapturing")
# Takes a size and a stream, and gives an address from the current device's caching allocator.
allocate: Callable[[int, int], int] = _private("_cuda_cudaCachingAllocator_raw_alloc")
# Kernels that are already queued on the memory's stream may still use it.
free: Callable[[int], None] = _private("_cuda_cudaCachingAllocator_raw_delete")


@cache
def tensor_factory() -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """Inductor's `empty_strided(shape, strides, dtype)`, for the current device."""
    return vars(torch._C._dynamo.guards)["_empty_strided_cuda"]

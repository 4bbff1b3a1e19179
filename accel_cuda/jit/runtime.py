"""The private calls of torch that launches use. The public ones take microseconds each."""

from collections.abc import Callable
from functools import cache

import torch


def current_device() -> int:
    return torch._C._cuda_getDevice()


def current_stream(index: int) -> int:
    """The raw handle of that device's current stream."""
    return torch._C._cuda_getCurrentRawStream(index)


def is_capturing() -> bool:
    """Whether the current stream is being captured into a CUDA graph."""
    return torch._C._cuda_isCurrentStreamCapturing()


def allocate(size: int, stream: int) -> int:
    """The address of scratch memory from torch's caching allocator, on the current device."""
    return torch._C._cuda_cudaCachingAllocator_raw_alloc(size, stream)


def free(address: int) -> None:
    """Kernels that are already queued on the memory's stream may still use it."""
    torch._C._cuda_cudaCachingAllocator_raw_delete(address)


@cache
def tensor_factory() -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]:
    """Inductor's `empty_strided(shape, strides, dtype)`, for the current device."""
    return vars(torch._C._dynamo.guards)["_empty_strided_cuda"]

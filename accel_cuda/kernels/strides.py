"""Which tensors the kernels can read in chunks of 16 bytes, and how they are told of a cache."""

from functools import lru_cache

import torch

from accel import InvalidInputError
from accel_cuda.kernels.params import PAGED_CACHE

View = tuple[int, tuple[int, ...], tuple[int, ...]]  # a tensor's address, shape and strides
STRIDE_LIMIT = 1 << 39  # in elements; it is TMA's


def can_read(address: int, strides: tuple[int, ...]) -> bool:
    """Takes a 16-bit tensor of three or four axes. It runs on each call, so it avoids loops."""
    outer = strides[0] | strides[-3] | strides[-2]
    is_odd = address % 16 or outer % 8 or outer >= STRIDE_LIMIT or 0 in strides
    return not is_odd and strides[-1] == 1


def readable(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if the kernels can read it, else a contiguous copy."""
    if can_read(tensor.data_ptr(), tensor.stride()):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


@lru_cache(4096)
def paged_cache(view: View, itemsize: int = 2) -> bytes:
    """The `PagedCache` of aligned keys or values, for a kernel that gathers them."""
    address, shape, _ = view
    return PAGED_CACHE.pack(address, *byte_strides(view, itemsize), shape[0])


def byte_strides(view: View, itemsize: int) -> list[int]:
    """Those of the three outer axes, each a multiple of 16. The first axis may be absent."""
    _, shape, strides = view
    *sizes, columns = (1, *shape)[-4:]
    legal = []
    for size, stride in zip(sizes, (strides[0], *strides)[-4:], strict=False):
        if 0 < stride < STRIDE_LIMIT and stride * itemsize % 16 == 0:
            legal.append(stride * itemsize)
        elif size == 1:  # the stride is never used, but the driver checks it
            legal.append(-(-columns * itemsize // 16) * 16)
        else:  # only a cache gets here, since other tensors are copied
            raise InvalidInputError(
                f"accel's CUDA kernels cannot read a cache with a stride of {stride} elements; "
                f"strides must be multiples of {16 // itemsize}, and under 2^39"
            )
    return legal

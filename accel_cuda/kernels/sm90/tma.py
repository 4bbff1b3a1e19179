"""Which tensors TMA can read, and how the kernels are told of them."""

from functools import lru_cache

import torch

from accel import InvalidInputError
from accel_cuda.jit import driver
from accel_cuda.kernels.params import PAGED_CACHE

View = tuple[int, tuple[int, ...], tuple[int, ...]]  # a tensor's address, shape and strides
STRIDE_LIMIT = 1 << 39  # in 16-bit elements
BOX_COLUMNS = 64


def can_read(address: int, strides: tuple[int, ...]) -> bool:
    """Takes a 16-bit tensor of three or four axes. It runs on each call, so it avoids loops."""
    outer = strides[0] | strides[-3] | strides[-2]
    is_odd = address % 16 or outer % 8 or outer >= STRIDE_LIMIT or 0 in strides
    return not is_odd and strides[-1] == 1


def readable(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if TMA can read it, else a contiguous copy."""
    if can_read(tensor.data_ptr(), tensor.stride()):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


@lru_cache(4096)
def tensor_map(view: View, box_tokens: int, box_heads: int = 0) -> bytes:
    """The map of an aligned 16-bit `[outer, tokens, heads, size]` tensor; `outer` may be absent.

    Coordinates run column, token, head, outer. Given `box_heads`, head comes before token.
    """
    address, shape, strides = view
    *sizes, columns = (1, *shape)[-4:]
    strides = (strides[0], *strides)[-4:]
    order, box = ((2, 1, 0), (box_heads, box_tokens)) if box_heads else ((1, 2, 0), (box_tokens, 1))
    return driver.encode_tensor_map(
        address,
        [columns, *[sizes[axis] for axis in order]],
        [2 * _legal_stride(sizes[axis], strides[axis], columns) for axis in order],
        [BOX_COLUMNS, *box, 1],
    )


@lru_cache(4096)
def paged_cache(view: View) -> bytes:
    """What stands for the map of an aligned 16-bit cache whose blocks are too small for TMA."""
    address, (*sizes, columns), strides = view
    in_bytes = [2 * _legal_stride(size, strides[axis], columns) for axis, size in enumerate(sizes)]
    return PAGED_CACHE.pack(address, *in_bytes, sizes[0])


def _legal_stride(size: int, stride: int, columns: int) -> int:
    if 0 < stride < STRIDE_LIMIT and stride % 8 == 0:
        return stride
    if size > 1:  # only a cache gets here, since other tensors are copied
        raise InvalidInputError(
            f"HOPPER_ATTN cannot read a cache with a stride of {stride} elements; "
            "strides must be multiples of 8, and under 2^39"
        )
    return columns  # the stride is never used, but the driver checks it

"""How Hopper's kernels are told of the tensors that they load."""

from functools import lru_cache

from accel_cuda.jit import driver
from accel_cuda.kernels.strides import View, byte_strides, paged_cache


@lru_cache(4096)
def tensor_map(
    view: View, box_tokens: int, box_heads: int = 0, itemsize: int = 2, box_bytes: int = 128
) -> bytes:
    """The map of an aligned `[outer, tokens, heads, size]` tensor; `outer` may be absent.

    Coordinates run column, token, head, outer. Given `box_heads`, head comes before token. A row
    of a box has `box_bytes` (32, 64 or 128), which is the swizzle's width too.
    """
    address, shape, _ = view
    *sizes, columns = (1, *shape)[-4:]
    strides = byte_strides(view, itemsize)
    order, box = ((2, 1, 0), (box_heads, box_tokens)) if box_heads else ((1, 2, 0), (box_tokens, 1))
    return driver.encode_tensor_map(
        address,
        [columns, *[sizes[axis] for axis in order]],
        [strides[axis] for axis in order],
        [box_bytes // itemsize, *box, 1],
        itemsize,
    )


@lru_cache(4096)
def kv_sources(
    k: View, v: View, box_keys: int, itemsize: int, box_bytes: int = 128
) -> tuple[bytes, bytes, bytes, bytes]:
    """The fields of `KV_SOURCES`. Keys that come one at a time are gathered."""
    if box_keys == 1:
        return b"", b"", paged_cache(k, itemsize), paged_cache(v, itemsize)
    k_map = tensor_map(k, box_keys, 0, itemsize, box_bytes)
    return k_map, tensor_map(v, box_keys, 0, itemsize, box_bytes), b"", b""

"""Device code: finding a tile of keys and values, and loading it."""

from typing import NamedTuple

import triton
import triton.language as tl

from accel.kernels.triton.rows import load_rows, widen


class Keys(NamedTuple):
    """One KV head of one sequence. Strides are of a block, a row, a head and an element."""

    k: tl.tensor
    v: tl.tensor
    k_strides: tl.tuple
    v_strides: tl.tuple
    table: tl.tensor  # the block table, or the list of a block mask's row
    num_blocks: tl.tensor  # in the cache, or in that row
    k_tiles: tl.tensor_descriptor  # of the whole tensors, if `T.has_descriptors`
    v_tiles: tl.tensor_descriptor
    origin: tl.tuple  # in those: the sequence, its first row and the head


class KvTile(NamedTuple):
    """The keys at positions `start + offsets`, and where they lie."""

    start: tl.tensor
    offsets: tl.tensor
    exists: tl.tensor
    k_rows: tl.tensor
    v_rows: tl.tensor


@triton.jit
def block_ids(
    keys: Keys, start: tl.tensor, offsets: tl.tensor, exists: tl.tensor, T: tl.constexpr
) -> tl.tensor:
    if T.starts_at_blocks:
        columns = start // T.block_size + offsets // T.block_size
    else:
        columns = (start + offsets).to(tl.uint32) // T.block_size
    return tl.load(keys.table + columns, exists, -1)


@triton.jit
def paged_tile(
    keys: Keys,
    blocks: tl.tensor,
    start: tl.tensor,
    offsets: tl.tensor,
    exists: tl.tensor,
    T: tl.constexpr,
) -> KvTile:
    """A block outside the cache reads as zeros."""
    blocks = blocks.to(tl.uint32, bitcast=True)
    exists &= blocks < keys.num_blocks.to(tl.uint32)
    within = (offsets if T.starts_at_blocks else start + offsets).to(tl.uint32) % T.block_size
    k_rows = keys.k + _times(within, keys.k_strides[1], T) + _times(blocks, keys.k_strides[0], T)
    v_rows = keys.v + _times(within, keys.v_strides[1], T) + _times(blocks, keys.v_strides[0], T)
    return KvTile(start, offsets, exists, k_rows, v_rows)


@triton.jit
def _times(index: tl.tensor, stride: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """A product of two 32-bit numbers is one instruction. Longer strides count as strided."""
    if not T.is_strided:
        stride = stride.to(tl.uint32)
    return index.to(tl.int64) * stride.to(tl.int64)


@triton.jit
def plain_tile(keys: Keys, start: tl.tensor, offsets: tl.tensor, exists: tl.tensor) -> KvTile:
    first, within = tl.cast(start, tl.int64), offsets.to(tl.int64)
    k_rows = keys.k + first * keys.k_strides[1] + within * keys.k_strides[1]
    v_rows = keys.v + first * keys.v_strides[1] + within * keys.v_strides[1]
    return KvTile(start, offsets, exists, k_rows, v_rows)


@triton.jit
def load_keys(
    keys: Keys, tile: KvTile, DTYPE: tl.constexpr, IS_EDGE: tl.constexpr, T: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first `T.head_width` columns, and the rest if there is one."""
    if T.has_descriptors and not IS_EDGE:
        k = _copy(keys.k_tiles, keys.origin, tile.start, T.head_width, T)
    else:
        k = load_rows(tile.k_rows, tile.exists, keys.k_strides[3], 0, T.head_width, T.head_size, T)
    k = widen(k, DTYPE, T)
    rest = k
    if T.rest_width:
        stride = keys.k_strides[3]
        rest = load_rows(
            tile.k_rows, tile.exists, stride, T.head_width, T.rest_width, T.head_size, T
        )
        rest = widen(rest, DTYPE, T)
    return k, rest


@triton.jit
def load_values(
    keys: Keys, tile: KvTile, k: tl.tensor, IS_EDGE: tl.constexpr, T: tl.constexpr
) -> tl.tensor:
    if T.is_latent and T.value_width == T.head_width:
        v = k
    elif T.has_descriptors and not IS_EDGE:
        v = _copy(keys.v_tiles, keys.origin, tile.start, T.value_width, T)
    else:
        v = load_rows(
            tile.v_rows, tile.exists, keys.v_strides[3], 0, T.value_width, T.value_size, T
        )
        v = widen(v, k.dtype, T)
    return v


@triton.jit
def _copy(
    tiles: tl.tensor_descriptor,
    origin: tl.tuple,
    start: tl.tensor,
    WIDTH: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    sequence, first_row, head = origin
    return tiles.load([sequence, head, first_row + start, 0]).reshape(T.keys, WIDTH)

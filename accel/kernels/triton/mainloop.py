"""Device code: a tile of query rows against a range of keys, or against a list of them."""

from typing import NamedTuple

import triton
import triton.language as tl

from accel.kernels.triton.block_mask import is_marked, marked_before, marked_key
from accel.kernels.triton.keys import Keys, KvTile, block_ids, paged_tile, plain_tile
from accel.kernels.triton.scores import Mask, Queries, allowed
from accel.kernels.triton.softmax import Partial, add_tile, no_keys


class KeyRange(NamedTuple):
    begin: tl.tensor
    end: tl.tensor


@triton.jit
def attend_range(
    queries: Queries, mask: Mask, keys: Keys, read: KeyRange, unmasked: KeyRange, T: tl.constexpr
) -> Partial:
    """Every row sees all of `unmasked`. The other keys of `read` are the edges."""
    walked = read
    unmasked = KeyRange(_clamp(unmasked.begin, read), _clamp(unmasked.end, read))
    if T.sparse_block:
        walked, unmasked = _marked(keys, read, T), _marked(keys, unmasked, T)
    origin = walked.begin // T.alignment * T.alignment
    edges = tl.where(walked.end > walked.begin, tl.cdiv(walked.end - origin, T.edge_keys), 0)
    partial, inner = no_keys(T), KeyRange(origin, origin)
    if T.has_inner_loop:
        unit = max(T.edge_keys, T.alignment)
        first = origin + tl.cdiv(unmasked.begin - origin, unit) * unit
        inner = KeyRange(first, first + tl.maximum(unmasked.end - first, 0) // T.keys * T.keys)
        edges -= (inner.end - first) // T.edge_keys
        partial = _attend_inner(partial, queries, mask, keys, inner, T)

    offsets = tl.arange(0, T.edge_keys)
    firsts, ends = (
        tl.maximum(queries.first_keys, read.begin),
        tl.minimum(queries.key_ends, read.end),
    )
    for i in range(edges):
        start = origin + i * T.edge_keys
        if T.has_inner_loop:
            start += tl.where(start < inner.begin, 0, inner.end - inner.begin)
        if T.sparse_block:
            start = marked_key(keys, start, True, T)
        index = start + offsets
        exists = index < read.end
        if T.alignment > 1:
            exists &= index >= read.begin
        tile = _tile(keys, start, offsets, exists, T)
        seen = (offsets[None, :] >= (firsts - start)[:, None]) & (
            offsets[None, :] < (ends - start)[:, None]
        )
        if T.has_bool_mask:
            shown = allowed(mask, index, exists, T)
            if tl.max(shown.to(tl.int32)) != 0:
                partial = add_tile(partial, queries, mask, keys, tile, seen & shown, True, T)
        else:
            if T.has_tree:
                seen &= allowed(mask, index, exists, T)
            partial = add_tile(partial, queries, mask, keys, tile, seen, True, T)
    return partial


@triton.jit
def _attend_inner(
    partial: Partial, queries: Queries, mask: Mask, keys: Keys, inner: KeyRange, T: tl.constexpr
) -> Partial:
    offsets, exists = tl.arange(0, T.keys), tl.full((T.keys,), True, tl.int1)
    found = _look_up(keys, inner.begin, inner.begin < inner.end, T)
    # Counted, as Triton 3.8 does not pipeline a stepped range that follows a key mask.
    for i in range((inner.end - inner.begin) // T.keys):
        start = inner.begin + i * T.keys
        # Read a tile ahead, block ids stay in registers and take no stage of the pipeline.
        ahead = _look_up(keys, start + T.keys, start + T.keys < inner.end, T)
        if T.block_size:
            tile = paged_tile(keys, found, start, offsets, exists, T)
        else:
            tile = plain_tile(keys, found if T.sparse_block else start, offsets, exists)
        partial, found = add_tile(partial, queries, mask, keys, tile, exists, False, T), ahead
    return partial


@triton.jit
def _look_up(keys: Keys, start: tl.tensor, exists: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """What a tile's addresses wait for: its block ids, or else its first key."""
    if T.block_size:
        found = block_ids(keys, start, tl.arange(0, T.keys), exists, T)
    elif T.sparse_block:
        found = marked_key(keys, start, exists, T)
    else:
        found = start
    return found


@triton.jit
def attend_picked(
    queries: Queries,
    mask: Mask,
    keys: Keys,
    read: KeyRange,
    picks: tl.tensor,
    stride: tl.tensor,
    share: KeyRange,
    T: tl.constexpr,
) -> Partial:
    """For one query, which sees `read`: this share of its key indices, whatever their values."""
    partial = no_keys(T)
    for at in range(share.begin, share.end, T.keys):
        columns = at + tl.arange(0, T.keys)
        index = tl.load(picks + columns.to(tl.int64) * stride, columns < share.end, -1)
        exists = (index >= read.begin) & (index < read.end)
        if T.sparse_block:
            exists &= is_marked(keys, index, exists, T)
        seen = exists[None, :]
        if T.has_bool_mask or T.has_tree:
            seen = seen & allowed(mask, index, exists, T)
        tile = _tile(keys, read.end, index - read.end, exists, T)
        partial = add_tile(partial, queries, mask, keys, tile, seen, True, T)
    return partial


@triton.jit
def _tile(
    keys: Keys, start: tl.tensor, offsets: tl.tensor, exists: tl.tensor, T: tl.constexpr
) -> KvTile:
    if T.block_size:
        blocks = block_ids(keys, start, offsets, exists, T)
        tile = paged_tile(keys, blocks, start, offsets, exists, T)
    else:
        tile = plain_tile(keys, start, offsets, exists)
    return tile


@triton.jit
def _clamp(key: tl.tensor, read: KeyRange) -> tl.tensor:
    return tl.minimum(tl.maximum(key, read.begin), read.end)


@triton.jit
def _marked(keys: Keys, span: KeyRange, T: tl.constexpr) -> KeyRange:
    return KeyRange(marked_before(keys, span.begin, T), marked_before(keys, span.end, T))

"""Device code: the two attention kernels, which differ in how a program finds its work.

Programs go through `swizzle` KV heads at a time, so that those that run together find their keys
in the L2 cache. With key indices a program has one token, and splits divide its indices.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from accel.kernels.schedule import tiles as fields
from accel.kernels.schedule import worklist
from accel.kernels.triton.arguments import Given
from accel.kernels.triton.combine import COMBINE_INTS, Outputs, store_output, store_partial
from accel.kernels.triton.keys import Keys
from accel.kernels.triton.mainloop import KeyRange, attend_picked, attend_range
from accel.kernels.triton.rows import load_rows
from accel.kernels.triton.scores import Mask, Queries
from accel.kernels.triton.softmax import finish
from accel.kernels.triton.visibility import (
    NO_SPAN_START,
    QUERY_INDEX,
    Rule,
    first_key,
    key_end,
    query_row,
)

HEADER_INTS = tl.constexpr(worklist.HEADER_INTS)
NUM_TILES = tl.constexpr(worklist.NUM_TILES)
SWIZZLE_HEADS = tl.constexpr(worklist.SWIZZLE_HEADS)
TILE_INTS = tl.constexpr(fields.TILE_INTS)
FIRST_TOKEN = tl.constexpr(fields.FIRST_TOKEN)
TOKENS = tl.constexpr(fields.TOKENS)
POSITION = tl.constexpr(fields.POSITION)
KEY_BEGIN = tl.constexpr(fields.KEY_BEGIN)
KEY_END = tl.constexpr(fields.KEY_END)
KV_OFFSET = tl.constexpr(fields.KV_OFFSET)
COMBINE = tl.constexpr(fields.COMBINE)
SPLIT = tl.constexpr(fields.SPLIT)
SCANNED_KEYS = tl.constexpr(1024)


class Rows(NamedTuple):
    """For each row of a tile."""

    offsets: tl.tensor  # its token within the tile
    heads: tl.tensor
    exists: tl.tensor


@triton.jit
def attend_varlen(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor,
    partials: tl.tensor,
    work: tl.tensor,
    block_table: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    k_tiles: tl.tensor_descriptor,
    v_tiles: tl.tensor_descriptor,
    given: Given,
    has_lse: tl.tensor,
    sink_bytes: tl.tensor,
    num_blocks: tl.tensor,
    num_tokens: tl.tensor,
    splits: tl.tensor,
    listed_tokens: tl.tensor,
    combines_at: tl.tensor,
    rule: Rule,
    scale: tl.tensor,
    softcap: tl.tensor,
    T: tl.constexpr,
) -> None:
    """Packed and paged: one program per KV head and work tile that the list has room for.

    With key indices, there are `splits` of them for each of the `listed_tokens` of a work tile.
    """
    num_tiles, swizzle = tl.load(work + NUM_TILES), tl.load(work + SWIZZLE_HEADS)
    program = tl.program_id(0) // T.group_parts
    if T.has_key_indices:
        share, skipped = program % splits, program // splits % listed_tokens
        program //= splits * listed_tokens
    if program >= num_tiles * T.kv_heads:
        return
    index, kv_head = _place(program, num_tiles, swizzle)
    tile = work + HEADER_INTS + index * TILE_INTS
    first_token, count = tl.load(tile + FIRST_TOKEN), tl.load(tile + TOKENS)
    position, kv_offset = tl.load(tile + POSITION), tl.load(tile + KV_OFFSET)
    read, split = (
        KeyRange(tl.load(tile + KEY_BEGIN), tl.load(tile + KEY_END)),
        tl.load(tile + SPLIT),
    )
    if T.has_key_indices:
        first_token, position = first_token + skipped, position + skipped
        if (skipped >= count) | (first_token >= num_tokens):
            return
        count = tl.minimum(count, 1)

    offsets, heads, exists = _rows(kv_head, count, T)
    combines = work + combines_at + (tl.load(tile + COMBINE) + offsets) * COMBINE_INTS
    tokens = first_token + offsets
    if first_token < 0:
        tokens = tl.load(combines, exists, 0)
    exists &= tokens < num_tokens  # a list from the device may name rows that q does not have
    rows, value_scale = Rows(offsets, heads, exists), scale
    if T.is_quantized:
        scale *= tl.load(given.scales.key + kv_head * given.scales.key_stride)
        value_scale = tl.load(given.scales.value + kv_head * given.scales.value_stride)
    queries = _queries(q, q_strides, tokens, rows, position, rule, work, given, scale, softcap, T)
    read, unmasked = _key_ranges(rule, work, first_token, count, position, read)

    mask = Mask(work, count, count, count)
    if T.has_tree:
        has_row = exists & (given.mask_width > 0)
        own = queries.positions - tl.load(query_row(rule, work, tokens) + QUERY_INDEX, has_row, 0)
        own = tl.where(has_row, own, NO_SPAN_START)
        unmasked = KeyRange(unmasked.begin, tl.minimum(unmasked.end, tl.min(own)))
        mask_rows = given.mask + tokens.to(tl.int64) * given.mask_strides[2]
        mask = Mask(mask_rows, given.mask_strides[3], own, given.mask_width)

    k += kv_head.to(tl.int64) * k_strides[2]
    v += kv_head.to(tl.int64) * v_strides[2]
    if not T.block_size:
        k += kv_offset.to(tl.int64) * k_strides[1]
        v += kv_offset.to(tl.int64) * v_strides[1]
    table, origin = block_table + kv_offset, (kv_head * 0, kv_offset, kv_head)
    keys = Keys(k, v, k_strides, v_strides, table, num_blocks, k_tiles, v_tiles, origin)
    if T.has_key_indices:
        picks, stride = given.picks + first_token * given.pick_strides[1], given.pick_strides[2]
        own_picks = _share(KeyRange(0, given.num_picks), share, splits, T)
        partial = attend_picked(queries, mask, keys, read, picks, stride, own_picks, T)
        is_whole = splits == 1
    else:
        partial, is_whole = attend_range(queries, mask, keys, read, unmasked, T), split < 0
    partial = finish(partial, queries, value_scale, T)
    if is_whole:
        outputs = Outputs(out, lse, sinks, has_lse, sink_bytes)
        store_output(outputs, partial, tokens, heads, exists, T)
    elif T.has_key_indices:
        store_partial(partials, partial, tokens * splits + share, heads, exists, T)
    else:
        store_partial(partials, partial, tl.load(combines + 1, exists, 0) + split, heads, exists, T)


@triton.jit
def attend_dense(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor,
    partials: tl.tensor,
    lists: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    k_tiles: tl.tensor_descriptor,
    v_tiles: tl.tensor_descriptor,
    given: Given,
    list_steps: tl.tuple,
    has_lse: tl.tensor,
    sink_bytes: tl.tensor,
    splits: tl.tensor,
    query_len: tl.tensor,
    kv_len: tl.tensor,
    swizzle: tl.tensor,
    rule: Rule,
    scale: tl.tensor,
    softcap: tl.tensor,
    T: tl.constexpr,
) -> None:
    """One program per sequence, KV head, tile of tokens and split of that tile's keys."""
    tiles = tl.cdiv(query_len, T.tile_tokens)
    index, batch_head = _place(tl.program_id(0) // T.group_parts, tiles * splits, swizzle)
    sequence, kv_head = (batch_head // T.kv_heads).to(tl.int64), batch_head % T.kv_heads
    split = index % splits
    first_token = (tiles - 1 - index // splits) * T.tile_tokens  # causal: the longest first
    count = tl.minimum(query_len - first_token, T.tile_tokens)
    position = first_token + kv_len - query_len
    read, unmasked = _key_ranges(rule, lists, first_token, count, position, KeyRange(0, kv_len))
    if not T.has_key_indices:
        read = _share(read, split, splits, T)

    rows = _rows(kv_head, count, T)
    offsets, heads, exists = rows
    tokens = first_token + offsets
    q += sequence * q_strides[0]
    queries = _queries(q, q_strides, tokens, rows, position, rule, lists, given, scale, softcap, T)

    mask, strides = Mask(lists, count, count, count), given.mask_strides
    if T.has_key_mask:
        mask = Mask(given.mask + sequence * strides[0], strides[3], count, count)
        if not T.has_key_indices:
            read, first_hole = _allowed_span(mask, read)
            unmasked = KeyRange(unmasked.begin, tl.minimum(unmasked.end, first_hole))
    elif T.has_bool_mask or T.has_bias:  # a row that does not exist reads the mask of one that does
        mask_rows = given.mask + sequence * strides[0]
        mask_rows += tl.where(exists, heads, kv_head * T.group) * strides[1]
        mask_rows += tl.where(exists, tokens, first_token) * strides[2]
        mask = Mask(mask_rows, strides[3], count, count)

    key_blocks = count
    if T.sparse_block:
        head, key_blocks = tl.min(heads), tl.cdiv(kv_len, T.sparse_block)
        lists += sequence * list_steps[0] + head * list_steps[1]
        lists += first_token // T.sparse_block * list_steps[2]
    k += sequence * k_strides[0] + kv_head.to(tl.int64) * k_strides[2]
    v += sequence * v_strides[0] + kv_head.to(tl.int64) * v_strides[2]
    origin = sequence.to(tl.int32), kv_head * 0, kv_head
    keys = Keys(k, v, k_strides, v_strides, lists, key_blocks, k_tiles, v_tiles, origin)
    if T.has_key_indices:
        picks = given.picks + sequence * given.pick_strides[0] + first_token * given.pick_strides[1]
        own_picks = _share(KeyRange(0, given.num_picks), split, splits, T)
        stride = given.pick_strides[2]
        partial = attend_picked(queries, mask, keys, read, picks, stride, own_picks, T)
    else:
        partial = attend_range(queries, mask, keys, read, unmasked, T)
    partial, out_rows = finish(partial, queries, scale, T), sequence * query_len + tokens
    if splits == 1:
        outputs = Outputs(out, lse, sinks, has_lse, sink_bytes)
        store_output(outputs, partial, out_rows, heads, exists, T)
    else:
        store_partial(partials, partial, out_rows * splits + split, heads, exists, T)


@triton.jit
def _place(
    program: tl.tensor, num_tiles: tl.tensor, swizzle: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A program's work tile and KV head."""
    turn = program // swizzle
    return turn % num_tiles, turn // num_tiles * swizzle + program % swizzle


@triton.jit
def _rows(kv_head: tl.tensor, count: tl.tensor, T: tl.constexpr) -> Rows:
    rows = tl.arange(0, T.rows)
    offsets = rows // T.tile_heads
    members = tl.program_id(0) % T.group_parts * T.tile_heads + rows % T.tile_heads
    return Rows(offsets, kv_head * T.group + members, (offsets < count) & (members < T.group))


@triton.jit
def _queries(
    q: tl.tensor,
    strides: tl.tuple,
    tokens: tl.tensor,
    rows: Rows,
    position: tl.tensor,
    rule: Rule,
    work: tl.tensor,
    given: Given,
    scale: tl.tensor,
    softcap: tl.tensor,
    T: tl.constexpr,
) -> Queries:
    offsets, heads, exists = rows
    q += tokens.to(tl.int64) * strides[1] + heads.to(tl.int64) * strides[2]
    values = load_rows(q, exists, strides[3], 0, T.head_width, T.head_size, T)
    rest = values
    if T.rest_width:
        rest = load_rows(q, exists, strides[3], T.head_width, T.rest_width, T.head_size, T)
    slopes = tl.full((T.rows,), 0, tl.float32)
    if T.has_alibi and given.has_slopes != 0:
        slopes = tl.load(given.slopes + heads * given.slope_stride, exists, 0)
    positions, own = position + offsets, tl.where(exists, tokens, -1)
    first_keys, ends = first_key(rule, work, own, positions), key_end(rule, work, own, positions)
    return Queries(values, rest, positions, first_keys, ends, slopes, scale, softcap)


@triton.jit
def _key_ranges(
    rule: Rule,
    work: tl.tensor,
    row: tl.tensor,
    count: tl.tensor,
    position: tl.tensor,
    listed: KeyRange,
) -> tuple[KeyRange, KeyRange]:
    """The part of `listed` that any of a tile's queries sees, and the keys that all of them see."""
    last_row, last = tl.where(row < 0, -1, row + count - 1), position + count - 1
    end = tl.maximum(tl.minimum(listed.end, key_end(rule, work, last_row, last)), 0)
    begin = tl.minimum(tl.maximum(listed.begin, first_key(rule, work, row, position)), end)
    by_all = KeyRange(first_key(rule, work, last_row, last), key_end(rule, work, row, position))
    return KeyRange(begin, end), by_all


@triton.jit
def _share(whole: KeyRange, split: tl.tensor, splits: tl.tensor, T: tl.constexpr) -> KeyRange:
    size = tl.cdiv(whole.end - whole.begin, splits * T.keys) * T.keys
    begin = tl.minimum(whole.begin + split * size, whole.end)
    return KeyRange(begin, tl.minimum(begin + size, whole.end))


@triton.jit
def _allowed_span(mask: Mask, read: KeyRange) -> tuple[KeyRange, tl.tensor]:
    """The range without its padding; then its end if the rest is all allowed, else its start."""
    firsts = tl.full((SCANNED_KEYS,), 0, tl.int32) + read.end
    ends = tl.full((SCANNED_KEYS,), 0, tl.int32)
    counts = tl.full((SCANNED_KEYS,), 0, tl.int32)
    for start in range(read.begin, read.end, SCANNED_KEYS):
        index = start + tl.arange(0, SCANNED_KEYS)
        allowed = tl.load(mask.rows + index.to(tl.int64) * mask.stride, index < read.end, 0) != 0
        firsts = tl.where(allowed, tl.minimum(firsts, index), firsts)
        ends = tl.where(allowed, index + 1, ends)
        counts += allowed.to(tl.int32)
    first = tl.min(firsts)
    last = tl.maximum(tl.max(ends), first)
    return KeyRange(first, last), tl.where(tl.sum(counts) == last - first, last, first)

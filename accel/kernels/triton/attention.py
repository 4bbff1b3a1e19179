"""Device code: the two attention kernels, which differ in how a program finds its work.

A query at position `p` sees keys `p - window_left` to `p + window_right`. Programs go through
`swizzle` KV heads at a time, so that those that run together find their keys in the L2 cache.
"""

import triton
import triton.language as tl

from accel.kernels.schedule import tiles as fields
from accel.kernels.schedule import worklist
from accel.kernels.triton.combine import COMBINE_INTS, Outputs, store_output, store_partial
from accel.kernels.triton.softmax import Keys, Queries, attend, load_rows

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
    has_lse: tl.tensor,
    sink_bytes: tl.tensor,
    num_blocks: tl.tensor,
    num_tokens: tl.tensor,
    combines_at: tl.tensor,
    window_left: tl.tensor,
    window_right: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    T: tl.constexpr,
) -> None:
    """Packed and paged: one program per KV head and work tile that the list has room for."""
    num_tiles, swizzle = tl.load(work + NUM_TILES), tl.load(work + SWIZZLE_HEADS)
    if tl.program_id(0) >= num_tiles * (T.kv_heads * T.group_parts):
        return
    index, kv_head = _place(num_tiles, swizzle, T)
    tile = work + HEADER_INTS + index * TILE_INTS
    first_token, count = tl.load(tile + FIRST_TOKEN), tl.load(tile + TOKENS)
    position, kv_offset = tl.load(tile + POSITION), tl.load(tile + KV_OFFSET)
    begin = tl.maximum(tl.load(tile + KEY_BEGIN), position - window_left)
    end = tl.minimum(tl.load(tile + KEY_END), position + count + window_right)
    split = tl.load(tile + SPLIT)

    offsets, heads, exists = _rows(kv_head, count, T)
    combines = work + combines_at + (tl.load(tile + COMBINE) + offsets) * COMBINE_INTS
    tokens = first_token + offsets
    if first_token < 0:
        tokens = tl.load(combines, exists, 0)
    exists &= tokens < num_tokens  # a list from the device may name rows that q does not have
    q_rows = q + tokens.to(tl.int64) * q_strides[1] + heads.to(tl.int64) * q_strides[2]
    values = load_rows(q_rows, exists, q_strides[3], T.head_size, T.head_width, T)
    positions = position + offsets
    queries = Queries(
        values, positions - window_left, positions + window_right, work, count, scale, softcap
    )

    k += kv_head.to(tl.int64) * k_strides[2]
    v += kv_head.to(tl.int64) * v_strides[2]
    if not T.block_size:
        k += kv_offset.to(tl.int64) * k_strides[1]
        v += kv_offset.to(tl.int64) * v_strides[1]
    keys = Keys(k, v, k_strides, v_strides, block_table + kv_offset, num_blocks)
    partial = attend(
        queries,
        keys,
        begin,
        end,
        position + count - 1 - window_left,
        position + window_right + 1,
        T,
    )
    if split < 0:
        store_output(
            Outputs(out, lse, sinks, has_lse, sink_bytes), partial, tokens, heads, exists, T
        )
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
    mask: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    mask_strides: tl.tuple,
    has_lse: tl.tensor,
    sink_bytes: tl.tensor,
    query_len: tl.tensor,
    kv_len: tl.tensor,
    splits: tl.tensor,
    swizzle: tl.tensor,
    window_left: tl.tensor,
    window_right: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    T: tl.constexpr,
) -> None:
    """One program per sequence, KV head, tile of tokens and split of that tile's keys."""
    tiles = tl.cdiv(query_len, T.tile_tokens)
    index, batch_head = _place(tiles * splits, swizzle, T)
    sequence, kv_head = (batch_head // T.kv_heads).to(tl.int64), batch_head % T.kv_heads
    split = index % splits
    first_token = (tiles - 1 - index // splits) * T.tile_tokens  # causal: the longest first
    count = tl.minimum(query_len - first_token, T.tile_tokens)
    position = first_token + kv_len - query_len
    begin = tl.maximum(position - window_left, 0)
    end = tl.minimum(position + count + window_right, kv_len)
    split_keys = tl.cdiv(tl.maximum(end - begin, 0), splits * T.keys) * T.keys
    begin += split * split_keys
    end = tl.minimum(end, begin + split_keys)
    unmasked_end = position + window_right + 1

    offsets, heads, exists = _rows(kv_head, count, T)
    tokens = (first_token + offsets).to(tl.int64)
    q_rows = q + sequence * q_strides[0] + tokens * q_strides[1] + heads.to(tl.int64) * q_strides[2]
    values = load_rows(q_rows, exists, q_strides[3], T.head_size, T.head_width, T)
    masks = mask + sequence * mask_strides[0]
    if T.has_key_mask:
        begin, end, first_hole = _allowed_span(masks, mask_strides[3], begin, end)
        unmasked_end = tl.minimum(unmasked_end, first_hole)
    else:  # a row that does not exist reads the mask of one that does
        mask_heads = tl.where(exists, heads, kv_head * T.group).to(tl.int64)
        masks += (
            mask_heads * mask_strides[1] + tl.where(exists, tokens, first_token) * mask_strides[2]
        )
    positions = position + offsets
    queries = Queries(
        values,
        positions - window_left,
        positions + window_right,
        masks,
        mask_strides[3],
        scale,
        softcap,
    )

    k += sequence * k_strides[0] + kv_head.to(tl.int64) * k_strides[2]
    v += sequence * v_strides[0] + kv_head.to(tl.int64) * v_strides[2]
    keys = Keys(k, v, k_strides, v_strides, mask, count)
    partial = attend(queries, keys, begin, end, position + count - 1 - window_left, unmasked_end, T)
    tokens += sequence * query_len
    if splits == 1:
        store_output(
            Outputs(out, lse, sinks, has_lse, sink_bytes), partial, tokens, heads, exists, T
        )
    else:
        store_partial(partials, partial, tokens * splits + split, heads, exists, T)


@triton.jit
def _place(
    num_tiles: tl.tensor, swizzle: tl.tensor, T: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's work tile and KV head."""
    program = tl.program_id(0) // T.group_parts
    turn = program // swizzle
    return turn % num_tiles, turn // num_tiles * swizzle + program % swizzle


@triton.jit
def _rows(
    kv_head: tl.tensor, count: tl.tensor, T: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each row of the tile: its token within the tile, its query head, and if it exists."""
    rows = tl.arange(0, T.rows)
    offsets = rows // T.tile_heads
    members = tl.program_id(0) % T.group_parts * T.tile_heads + rows % T.tile_heads
    return offsets, kv_head * T.group + members, (offsets < count) & (members < T.group)


@triton.jit
def _allowed_span(
    mask: tl.tensor, stride: tl.tensor, begin: tl.tensor, end: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The range without its padding; then its end if the rest is all allowed, else its start."""
    firsts = tl.full((SCANNED_KEYS,), 0, tl.int32) + end
    ends = tl.full((SCANNED_KEYS,), 0, tl.int32)
    counts = tl.full((SCANNED_KEYS,), 0, tl.int32)
    for start in range(begin, end, SCANNED_KEYS):
        index = start + tl.arange(0, SCANNED_KEYS)
        allowed = tl.load(mask + index.to(tl.int64) * stride, index < end, 0) != 0
        firsts = tl.where(allowed, tl.minimum(firsts, index), firsts)
        ends = tl.where(allowed, index + 1, ends)
        counts += allowed.to(tl.int32)
    first = tl.min(firsts)
    last = tl.maximum(tl.max(ends), first)
    return first, last, tl.where(tl.sum(counts) == last - first, last, first)

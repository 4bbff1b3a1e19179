"""Device code: the two attention kernels, which differ in how a program finds its work.

A query at position `p` sees keys `p - left` to `p + right`. Programs go through `section` key
heads at a time, so that those that run together find their keys in the L2 cache.
"""

import triton
import triton.language as tl

from accel_cuda.kernels import entries as fields
from accel_cuda.kernels import worklist
from accel_cuda.kernels.triton.results import MERGE_INTS, Outputs, store_output, store_partial
from accel_cuda.kernels.triton.softmax import Keys, Queries, attend, load_rows

HEADER_INTS = tl.constexpr(worklist.HEADER_INTS)
ENTRY_INTS = tl.constexpr(fields.ENTRY_INTS)
FIRST_TOKEN = tl.constexpr(fields.FIRST_TOKEN)
TOKENS = tl.constexpr(fields.TOKENS)
POSITION = tl.constexpr(fields.POSITION)
KEY_BEGIN = tl.constexpr(fields.KEY_BEGIN)
KEY_END = tl.constexpr(fields.KEY_END)
KEY_SOURCE = tl.constexpr(fields.KEY_SOURCE)
MERGE = tl.constexpr(fields.MERGE)
PIECE = tl.constexpr(fields.PIECE)
SCANNED_KEYS = tl.constexpr(1024)


@triton.jit
def attend_listed(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor,
    partials: tl.tensor,
    work: tl.tensor,
    q_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    has_lse: tl.tensor,
    sink_bytes: tl.tensor,
    num_blocks: tl.tensor,
    merges_at: tl.tensor,
    blocks_at: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    F: tl.constexpr,
) -> None:
    """Packed and paged: one program per key head and entry that the work list has room for."""
    entries, section = tl.load(work), tl.load(work + 2)
    if tl.program_id(0) >= entries * (F.kv_heads * F.group_parts):
        return
    index, kv_head = _place(entries, section, F)
    entry = work + HEADER_INTS + index * ENTRY_INTS
    first_token, count = tl.load(entry + FIRST_TOKEN), tl.load(entry + TOKENS)
    position, source = tl.load(entry + POSITION), tl.load(entry + KEY_SOURCE)
    begin = tl.maximum(tl.load(entry + KEY_BEGIN), position - left)
    end = tl.minimum(tl.load(entry + KEY_END), position + count + right)
    piece = tl.load(entry + PIECE)

    offsets, heads, exists = _rows(kv_head, count, F)
    merges = work + merges_at + (tl.load(entry + MERGE) + offsets) * MERGE_INTS
    tokens = first_token + offsets
    if first_token < 0:
        tokens = tl.load(merges, exists, 0)
    q_rows = q + tokens.to(tl.int64) * q_strides[1] + heads.to(tl.int64) * q_strides[2]
    values = load_rows(q_rows, exists, q_strides[3], F.head_size, F.head_width, F)
    positions = position + offsets
    queries = Queries(values, positions - left, positions + right, work, count, scale, softcap)

    k += kv_head.to(tl.int64) * k_strides[2]
    v += kv_head.to(tl.int64) * v_strides[2]
    if not F.block_size:
        k += source.to(tl.int64) * k_strides[1]
        v += source.to(tl.int64) * v_strides[1]
    keys = Keys(k, v, k_strides, v_strides, work + blocks_at + source, num_blocks)
    sums = attend(queries, keys, begin, end, position + count - 1 - left, position + right + 1, F)
    if piece < 0:
        store_output(Outputs(out, lse, sinks, has_lse, sink_bytes), sums, tokens, heads, exists, F)
    else:
        store_partial(partials, sums, tl.load(merges + 1, exists, 0) + piece, heads, exists, F)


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
    pieces: tl.tensor,
    section: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    F: tl.constexpr,
) -> None:
    """One program per sequence, key head, tile of tokens and piece of that tile's keys."""
    tiles = tl.cdiv(query_len, F.tile_tokens)
    index, lane = _place(tiles * pieces, section, F)
    sequence, kv_head = (lane // F.kv_heads).to(tl.int64), lane % F.kv_heads
    piece = index % pieces
    first_token = (tiles - 1 - index // pieces) * F.tile_tokens  # causal: the longest first
    count = tl.minimum(query_len - first_token, F.tile_tokens)
    position = first_token + kv_len - query_len
    begin = tl.maximum(position - left, 0)
    end = tl.minimum(position + count + right, kv_len)
    share = tl.cdiv(tl.maximum(end - begin, 0), pieces * F.keys) * F.keys
    begin += piece * share
    end = tl.minimum(end, begin + share)
    clear_end = position + right + 1

    offsets, heads, exists = _rows(kv_head, count, F)
    tokens = (first_token + offsets).to(tl.int64)
    q_rows = q + sequence * q_strides[0] + tokens * q_strides[1] + heads.to(tl.int64) * q_strides[2]
    values = load_rows(q_rows, exists, q_strides[3], F.head_size, F.head_width, F)
    masks = mask + sequence * mask_strides[0]
    if F.has_key_mask:
        begin, end, first_hole = _allowed_span(masks, mask_strides[3], begin, end)
        clear_end = tl.minimum(clear_end, first_hole)
    else:  # a row that does not exist reads the mask of one that does
        mask_heads = tl.where(exists, heads, kv_head * F.group).to(tl.int64)
        masks += (
            mask_heads * mask_strides[1] + tl.where(exists, tokens, first_token) * mask_strides[2]
        )
    positions = position + offsets
    queries = Queries(
        values, positions - left, positions + right, masks, mask_strides[3], scale, softcap
    )

    k += sequence * k_strides[0] + kv_head.to(tl.int64) * k_strides[2]
    v += sequence * v_strides[0] + kv_head.to(tl.int64) * v_strides[2]
    keys = Keys(k, v, k_strides, v_strides, mask, count)
    sums = attend(queries, keys, begin, end, position + count - 1 - left, clear_end, F)
    tokens += sequence * query_len
    if pieces == 1:
        store_output(Outputs(out, lse, sinks, has_lse, sink_bytes), sums, tokens, heads, exists, F)
    else:
        store_partial(partials, sums, tokens * pieces + piece, heads, exists, F)


@triton.jit
def _place(entries: tl.tensor, section: tl.tensor, F: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's entry and key head."""
    program = tl.program_id(0) // F.group_parts
    turn = program // section
    return turn % entries, turn // entries * section + program % section


@triton.jit
def _rows(
    kv_head: tl.tensor, count: tl.tensor, F: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For each row of the tile: its token within the tile, its query head, and if it exists."""
    rows = tl.arange(0, F.rows)
    offsets = rows // F.tile_heads
    members = tl.program_id(0) % F.group_parts * F.tile_heads + rows % F.tile_heads
    return offsets, kv_head * F.group + members, (offsets < count) & (members < F.group)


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

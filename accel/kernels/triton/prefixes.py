"""Device code: the scheduler's first kernel, which ranks sequences and finds shared prefixes.

Lengths may be anything, so each is clamped to the capacity as it is read.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from accel.kernels.schedule import cascade

MIN_SHARED_KEYS = tl.constexpr(cascade.MIN_SHARED_KEYS)
COMPARED_BLOCKS = tl.constexpr(1024)  # at once
# The kernel's result: an array of `T.width` ints for each, in order of falling length.
SEQUENCE, FIRST_TOKEN, QUERIES, KEYS = (tl.constexpr(i) for i in range(4))
LEADER = tl.constexpr(4)  # the first sequence of its group, or -1
COMMON_BLOCKS = tl.constexpr(5)  # that it has in common with the leader
GROUP_OFFSET, GROUP_TOKENS = tl.constexpr(6), tl.constexpr(7)  # its queries among the group's
GROUP_BLOCKS = tl.constexpr(8)  # by sequence, not by rank: for the least of a group's COMMON_BLOCKS
RANKED_ARRAYS = 9


class Step(NamedTuple):
    """What the kernels know of the capacity and the layer."""

    sequences: tl.tensor
    tokens: tl.tensor
    max_kv_len: tl.tensor
    table_stride: tl.tensor
    block_size: tl.tensor
    max_shared_queries: tl.tensor  # of a sequence that may share a prefix; 0 if none may
    shares_own_keys: tl.tensor  # 1 if a prefix may reach the queries' own positions, else 0
    scratch_at: tl.tensor


@triton.jit
def load_lengths(
    starts: tl.tensor, kv_lens: tl.tensor, index: tl.tensor, step: Step
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each sequence's first row, its queries and its keys."""
    exists = index < step.sequences
    first, end = tl.load(starts + index, exists, 0), tl.load(starts + index + 1, exists, 0)
    keys = tl.minimum(tl.maximum(tl.load(kv_lens + index, exists, 0), 0), step.max_kv_len)
    first = tl.minimum(tl.maximum(first, 0), step.tokens)
    queries = tl.minimum(tl.maximum(end, first), step.tokens) - first
    return first, queries, tl.where(queries > 0, keys, 0)


@triton.jit
def _shareable_blocks(queries: tl.tensor, keys: tl.tensor, step: Step) -> tl.tensor:
    """The whole blocks that all of a sequence's queries see, or 0 if it cannot share them."""
    seen_by_all = keys - queries * (1 - step.shares_own_keys)
    blocks = tl.where(queries <= step.max_shared_queries, tl.maximum(seen_by_all, 0), 0)
    blocks //= step.block_size
    return tl.where(blocks * step.block_size >= MIN_SHARED_KEYS, blocks, 0)


@triton.jit
def rank_sequences(
    starts: tl.tensor,
    kv_lens: tl.tensor,
    block_table: tl.tensor,
    work: tl.tensor,
    step: Step,
    T: tl.constexpr,
) -> None:
    """One program per sequence. Sequences that have one block at a fixed column form a group."""
    own, index = tl.program_id(0), tl.arange(0, T.width)
    first, queries, keys = load_lengths(starts, kv_lens, own, step)
    _, all_queries, all_keys = load_lengths(starts, kv_lens, index, step)
    rank = tl.sum(((all_keys > keys) | ((all_keys == keys) & (index < own))).to(tl.int32))
    record = work + step.scratch_at + rank

    common, leader = _shareable_blocks(queries, keys, step), own * 0 - 1
    if common > 0:
        probes = block_table + (MIN_SHARED_KEYS - 1) // step.block_size
        can_share = _shareable_blocks(all_queries, all_keys, step) > 0
        probed = tl.load(probes + index * step.table_stride, can_share, 0)
        is_alike = can_share & (probed == tl.load(probes + own * step.table_stride))
        group_tokens = tl.sum(tl.where(is_alike, all_queries, 0))
        if group_tokens > queries:
            leader = tl.min(tl.where(is_alike, index, own))
            before = tl.sum(tl.where(is_alike & (index < own), all_queries, 0))
            tl.store(record + GROUP_OFFSET * T.width, before)
            tl.store(record + GROUP_TOKENS * T.width, group_tokens)
            tl.store(work + step.scratch_at + GROUP_BLOCKS * T.width + own, common)
            ours, theirs = own * step.table_stride, leader * step.table_stride
            common = _common_blocks(block_table + ours, block_table + theirs, common)
    tl.store(record + SEQUENCE * T.width, own)
    tl.store(record + FIRST_TOKEN * T.width, first)
    tl.store(record + QUERIES * T.width, queries)
    tl.store(record + KEYS * T.width, keys)
    tl.store(record + LEADER * T.width, leader)
    tl.store(record + COMMON_BLOCKS * T.width, common)


@triton.jit
def _common_blocks(ours: tl.tensor, theirs: tl.tensor, most: tl.tensor) -> tl.tensor:
    start = most * 0
    while start < most:
        columns = start + tl.arange(0, COMPARED_BLOCKS)
        exists = columns < most
        differs = tl.load(ours + columns, exists, 0) != tl.load(theirs + columns, exists, 0)
        most = tl.min(tl.where(differs, columns, most))
        start += COMPARED_BLOCKS
    return most

"""Device code: the order of the scheduler's jobs, and their expansion into work tiles and combines.

A *job* is a sequence's own keys, or the prefix of the group that it leads.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from accel.kernels.schedule import host, tiles, worklist
from accel.kernels.triton import prefixes
from accel.kernels.triton.prefixes import Step
from accel.kernels.triton.visibility import Rule, first_key, key_end

HEADER_INTS = tl.constexpr(worklist.HEADER_INTS)
TILE_INTS = tl.constexpr(tiles.TILE_INTS)
PREFILL_ENDS_AT = tl.constexpr(host.PREFILL_ENDS_AT)
AT_ONCE = tl.constexpr(256)  # work tiles or combines

# Scratch, in units of `T.width` ints, after the first kernel's arrays.
GROUP_COMBINES = tl.constexpr(prefixes.RANKED_ARRAYS)  # by leader: its group's first combine
JOB_ENDS = GROUP_COMBINES + 1  # running totals of work tiles: prefixes, prefills, others, padding
TOKEN_ENDS = JOB_ENDS + 4  # running totals of combined tokens, then each one's first partial
JOBS = TOKEN_ENDS + 2  # a record for each prefix, then one for each sequence
JOB_INTS = tl.constexpr(9)  # the fields of a work tile for the whole job, and its splits
SCRATCH_ARRAYS = JOBS.value + 2 * JOB_INTS.value


class Tiling(NamedTuple):
    """The tile kernel's geometry, and the room for its work. Without that kernel, no tile fits."""

    tile_tokens: tl.tensor
    tile_keys: tl.tensor
    kv_heads: tl.tensor
    ctas: tl.tensor
    l2_keys: tl.tensor  # of one KV head, that stay in the L2 cache
    is_8_bit: tl.tensor  # 1 or 0, of the cache
    staggered_tiles: tl.tensor
    max_tiles: tl.tensor
    max_partials: tl.tensor
    combines_at: tl.tensor


@triton.jit
def seen_keys(
    work: tl.tensor,
    row: tl.tensor,
    position: tl.tensor,
    tokens: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    rule: Rule,
    tiling: Tiling,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The part of a range of keys that a tile of queries sees, and its length in KV tiles."""
    last_row = tl.where(row < 0, -1, row + tokens - 1)
    end = tl.maximum(tl.minimum(end, key_end(rule, work, last_row, position + tokens - 1)), 0)
    first_seen = first_key(rule, work, row, position) // 16 * 16
    begin = tl.minimum(tl.maximum(begin, first_seen), end)
    return begin, end, tl.cdiv(end - begin, tiling.tile_keys)


class Order(NamedTuple):
    """Prefixes start first. The prefills' work tiles are then spread among the first others."""

    count: tl.tensor
    prefixes: tl.tensor
    prefills: tl.tensor
    among: tl.tensor
    swizzle_heads: tl.tensor


@triton.jit
def order_jobs(
    work: tl.tensor,
    prefix_jobs: tl.tensor,
    jobs: tl.tensor,
    costs: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    step: Step,
    tiling: Tiling,
    T: tl.constexpr,
) -> Order:
    """Decode waits for memory and prefill for arithmetic, so a step with both interleaves them."""
    is_prefill = queries > tiling.tile_tokens
    prefills, others = tl.where(is_prefill, jobs, 0), tl.where(is_prefill, 0, jobs)
    prefix_count, prefill_count = tl.sum(prefix_jobs), tl.sum(prefills)
    count = prefix_count + prefill_count + tl.sum(others)
    ends = work + step.scratch_at + JOB_ENDS * T.width + tl.arange(0, T.width)
    tl.store(ends, tl.cumsum(prefix_jobs, 0))
    tl.store(ends + T.width, prefix_count + tl.cumsum(prefills, 0))
    tl.store(ends + 2 * T.width, prefix_count + prefill_count + tl.cumsum(others, 0))
    tl.store(ends + 3 * T.width, count)

    among, swizzle = count * 0, count * 0 + tiling.kv_heads
    if prefill_count > 0:
        decode_costs = tl.where(is_prefill, 0.0, costs)
        decode_cost = tl.sum(decode_costs)
        if decode_cost * 16 >= tl.sum(costs) - decode_cost:
            is_early = tl.cumsum(decode_costs, 0) - decode_costs < decode_cost * PREFILL_ENDS_AT
            among = tl.sum(tl.where(is_early, others, 0)) * (1 - tiling.is_8_bit)
        else:  # the most heads that divide them all, and whose keys stay in the L2 cache together
            most = tiling.l2_keys // tl.maximum(tl.max(keys), 1)
            heads = tl.arange(0, 128) + 1
            swizzle = tl.max(tl.where((tiling.kv_heads % heads == 0) & (heads <= most), heads, 1))
            # The last heads' longest tiles must not outlast the rest of those heads' work.
            longest = tl.max(costs / tl.maximum(jobs, 1))
            swizzle = tl.where(
                swizzle * tl.sum(costs) < tiling.ctas * longest, tiling.kv_heads, swizzle
            )
    return Order(count, prefix_count, prefill_count, among, swizzle)


@triton.jit
def expand_tiles(
    work: tl.tensor, order: Order, step: Step, rule: Rule, tiling: Tiling, T: tl.constexpr
) -> None:
    scratch = work + step.scratch_at
    for start in range(0, order.count, AT_ONCE):
        item = start + tl.arange(0, AT_ONCE)
        exists = item < order.count
        found, within = _search(scratch + JOB_ENDS * T.width, item, T.log_width + 2)
        job = (
            scratch
            + JOBS * T.width
            + tl.where(found < T.width, found, T.width + found % T.width) * JOB_INTS
        )
        record = _load_job(job, exists)
        first, tokens, position, begin, end, kv_offset, combine, first_split, splits = record

        # A job's last tokens come first.
        skipped = (tl.cdiv(tokens, tiling.tile_tokens) - 1 - within // splits) * tiling.tile_tokens
        tokens, position = tl.minimum(tokens - skipped, tiling.tile_tokens), position + skipped
        first = tl.where(exists & (first >= 0), first + skipped, -1)
        begin, end, kv_tiles = seen_keys(work, first, position, tokens, begin, end, rule, tiling)
        split, whole, spare = within % splits, kv_tiles // splits, kv_tiles % splits
        begin += (split * whole + tl.minimum(split, spare)) * tiling.tile_keys
        end = tl.minimum(end, begin + (whole + (split < spare)) * tiling.tile_keys)
        split = tl.where(first_split < 0, -1, first_split + split)
        tile = first, tokens, position, begin, end, kv_offset, combine + skipped, split
        store_row(work + HEADER_INTS + _place(item, order) * TILE_INTS, tile, exists)


@triton.jit
def _place(item: tl.tensor, order: Order) -> tl.tensor:
    """Merges two lists by each item's share of the way through its own."""
    prefill = (item - order.prefixes).to(tl.int64)
    other = prefill - order.prefills
    others_before = tl.cdiv(prefill * order.among, tl.maximum(order.prefills, 1))
    prefills_before = other * order.prefills // tl.maximum(order.among, 1) + 1
    prefills_before = tl.where(other < order.among, prefills_before, order.prefills)
    merged = tl.where(other < 0, prefill + others_before, other + prefills_before)
    return tl.where(prefill < 0, item, order.prefixes + merged.to(tl.int32))


@triton.jit
def expand_combines(
    work: tl.tensor, count: tl.tensor, step: Step, tiling: Tiling, T: tl.constexpr
) -> None:
    scratch = work + step.scratch_at
    for start in range(0, count, AT_ONCE):
        item = start + tl.arange(0, AT_ONCE)
        exists = item < count
        found, within = _search(scratch + TOKEN_ENDS * T.width, item, T.log_width)
        job = scratch + JOBS * T.width + (T.width + found) * JOB_INTS
        first, _, _, _, _, _, combine, first_split, splits = _load_job(job, exists)
        first_partial = tl.load(scratch + (TOKEN_ENDS + 1) * T.width + found, exists, 0)
        partials = first_split + splits
        record = first + within, first_partial + within * partials, partials
        store_row(work + tiling.combines_at + (combine + within) * 4, record, exists)


@triton.jit
def _search(
    ends: tl.tensor, item: tl.tensor, LOG_SIZE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first running total above each item, and the item's distance from the one before."""
    found, before = item * 0, item * 0
    for level in tl.static_range(LOG_SIZE):
        half = 1 << (LOG_SIZE - 1 - level)
        end = tl.load(ends + found + (half - 1))
        found, before = (
            tl.where(end <= item, found + half, found),
            tl.where(end <= item, end, before),
        )
    return found, item - before


@triton.jit
def _load_job(job: tl.tensor, exists: tl.tensor) -> tl.tuple:
    fields = ()
    for i in tl.static_range(JOB_INTS):
        fields += (tl.load(job + i, exists, 1),)  # type: ignore[assignment]
    return fields


@triton.jit
def store_row(row: tl.tensor, fields: tl.tuple, exists: tl.tensor) -> None:
    for i in tl.static_range(len(fields)):
        tl.store(row + i, fields[i], exists)

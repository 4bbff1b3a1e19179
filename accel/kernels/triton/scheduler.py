"""Device code: the scheduler's second kernel. One program writes the whole work list.

It decides for each sequence, with all of them in one vector. `jobs.py` turns those decisions into
work tiles and combines.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from accel.attn.batch import MAX_TOKENS
from accel.kernels.schedule import stream_k, worklist
from accel.kernels.triton import prefixes
from accel.kernels.triton.arguments import Costs
from accel.kernels.triton.jobs import (
    GROUP_COMBINES,
    JOB_INTS,
    JOBS,
    TOKEN_ENDS,
    Tiling,
    expand_combines,
    expand_tiles,
    order_jobs,
    seen_keys,
    store_row,
)
from accel.kernels.triton.prefixes import MIN_SHARED_KEYS, Step, load_lengths
from accel.kernels.triton.split_kv import (
    COMBINE_COST,
    cheaper_splits,
    count_splits,
    decode_groups,
    should_stagger,
)
from accel.kernels.triton.visibility import Rule, first_key

NUM_TILES = tl.constexpr(worklist.NUM_TILES)
NUM_COMBINES = tl.constexpr(worklist.NUM_COMBINES)
SWIZZLE_HEADS = tl.constexpr(worklist.SWIZZLE_HEADS)
RANGE_TILES = tl.constexpr(worklist.RANGE_TILES)
FIRST_TOKEN = tl.constexpr(worklist.FIRST_TOKEN)
END_TOKEN = tl.constexpr(worklist.END_TOKEN)
MAX_QUERIES = tl.constexpr(worklist.MAX_QUERIES)
STAGGERED_JOBS = tl.constexpr(worklist.STAGGERED_JOBS)
TILE_CTAS = tl.constexpr(worklist.TILE_CTAS)
TOLERATED_SURPLUS = tl.constexpr(stream_k.TOLERATED_SURPLUS)
COMBINES_PER_KV_TILE = tl.constexpr(stream_k.COMBINES_PER_KV_TILE)
PREFIX_UNIT = tl.constexpr(64)  # keys: a prefix ends where any kernel can start a KV tile
PREFIX_POSITION = tl.constexpr(MAX_TOKENS)  # so that no tree begins inside a prefix
MAX_SORTED = tl.constexpr(256)  # sequences; more would be slow to sort, and gain little by it


class StreamK(NamedTuple):
    """The decode kernel's geometry. Without that kernel, it takes no queries."""

    max_queries: tl.tensor
    tile_keys: tl.tensor
    box_keys: tl.tensor
    groups: tl.tensor
    sequences_at: tl.tensor


@triton.jit
def schedule(
    starts: tl.tensor,
    kv_lens: tl.tensor,
    work: tl.tensor,
    step: Step,
    rule: Rule,
    tiling: Tiling,
    decode: StreamK,
    costs: Costs,
    T: tl.constexpr,
) -> None:
    index = tl.arange(0, T.width)
    first_token = tl.minimum(tl.maximum(tl.load(starts), 0), step.tokens)
    rows, queries, keys = load_lengths(starts, kv_lens, index, step)
    total = tl.sum(queries.to(tl.int64))
    is_sound = total <= step.tokens - first_token  # or rows overlap, and the step counts as empty
    queries = tl.where(is_sound, queries, 0)
    tl.store(work + FIRST_TOKEN, first_token)
    tl.store(work + END_TOKEN, first_token + tl.where(is_sound, total, 0).to(tl.int32))
    tl.store(work + MAX_QUERIES, tl.max(queries))

    shared = index * 0
    needs_tiles = (tiling.max_tiles > 0) & is_sound
    if needs_tiles:
        shared = _shared_keys(work + step.scratch_at, step, tiling, T)
        needs_tiles = tl.max(tl.maximum(shared, queries - decode.max_queries)) > 0
    count, combines, range_tiles = first_token * 0, first_token * 0, first_token * 0
    groups = first_token * 0 + tl.where(decode.max_queries > 0, decode.groups, 0)
    tl.store(work + STAGGERED_JOBS, 0)
    tl.store(work + TILE_CTAS, 0)
    if needs_tiles:
        tl.debug_barrier()  # it may store those two again
        count, combines, groups = _list_tiles(work, shared, step, rule, tiling, decode, costs, T)
    if groups > 0:
        first_seen = first_key(rule, work, tl.where(queries > 0, rows, -1), keys - queries)
        read = keys - first_seen // decode.box_keys * decode.box_keys
        is_taken = (queries > 0) & ((queries <= decode.max_queries) | (count == 0))
        kv_tiles = tl.where(is_taken, tl.maximum(tl.cdiv(read, decode.tile_keys), 1), 0)
        _list_sequences(work, first_token, queries, keys, kv_tiles, step, decode, T)
        range_tiles = _range_tiles(kv_tiles, groups)
    tl.store(work + NUM_COMBINES, combines)
    tl.store(work + RANGE_TILES, range_tiles)
    # A kernel that starts early (PDL) reads the list before it waits. This release publishes it.
    tl.debug_barrier()
    tl.atomic_xchg(work + NUM_TILES, count)


@triton.jit
def _list_sequences(
    work: tl.tensor,
    first_token: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    kv_tiles: tl.tensor,
    step: Step,
    decode: StreamK,
    T: tl.constexpr,
) -> None:
    """As `schedule/stream_k.py` does."""
    index = tl.arange(0, T.width)
    tile_ends, token_ends = tl.cumsum(kv_tiles, 0), first_token + tl.cumsum(queries, 0)
    rows, exists = work + decode.sequences_at + 4 * index, index < step.sequences
    tl.store(work + decode.sequences_at, 0)
    tl.store(work + decode.sequences_at + 1, first_token)
    tl.store(rows + 2, keys, exists)
    tl.store(rows + 3, index * step.table_stride, exists)
    tl.store(rows + 4, tile_ends, exists)  # a sequence's ends are the next one's starts
    tl.store(rows + 5, token_ends, exists)


@triton.jit
def _range_tiles(kv_tiles: tl.tensor, groups: tl.tensor) -> tl.tensor:
    longest = tl.maximum(tl.max(kv_tiles), 1)
    least = tl.sqrt((longest // COMBINES_PER_KV_TILE).to(tl.float32) + 0.5).to(tl.int32)
    size = tl.maximum(tl.maximum(tl.cdiv(tl.sum(kv_tiles), groups), least), 1)
    surplus = longest - 1 - (size - 1) % longest
    return size + tl.where(surplus <= size * TOLERATED_SURPLUS, surplus, 0)


@triton.jit
def _ranked(
    scratch: tl.tensor, array: tl.constexpr, wanted: tl.tensor, T: tl.constexpr
) -> tl.tensor:
    return tl.load(scratch + array * T.width + tl.arange(0, T.width), wanted, 0)


@triton.jit
def _shared_keys(scratch: tl.tensor, step: Step, tiling: Tiling, T: tl.constexpr) -> tl.tensor:
    """By rank: the keys that each sequence reads with its group. All are 0 unless that pays."""
    exists = tl.arange(0, T.width) < step.sequences
    leader = _ranked(scratch, prefixes.LEADER, exists, T)
    common = _ranked(scratch, prefixes.COMMON_BLOCKS, exists, T)
    sequence = _ranked(scratch, prefixes.SEQUENCE, exists, T)
    is_member = exists & (leader >= 0)
    shared = leader * 0
    if tl.max(is_member.to(tl.int32)) > 0:
        least = scratch + prefixes.GROUP_BLOCKS * T.width + leader
        tl.atomic_min(least, common, is_member)
        tl.debug_barrier()
        shared = tl.load(least, is_member, 0, volatile=True) * step.block_size
        shared = tl.where(shared >= MIN_SHARED_KEYS, shared // PREFIX_UNIT * PREFIX_UNIT, 0)
        saved = tl.sum(tl.where(leader != sequence, shared, 0) / tiling.tile_keys)
        shared = tl.where(saved * tiling.kv_heads > tiling.ctas * COMBINE_COST, shared, 0)
    return shared


@triton.jit
def _list_tiles(
    work: tl.tensor,
    shared: tl.tensor,
    step: Step,
    rule: Rule,
    tiling: Tiling,
    decode: StreamK,
    costs: Costs,
    T: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """As `schedule/host.py` does. Counts the work tiles, combines and CTA groups of decodes."""
    scratch, index = work + step.scratch_at, tl.arange(0, T.width)
    exists, size, wave = index < step.sequences, tiling.tile_tokens, tiling.ctas / tiling.kv_heads
    sequence = _ranked(scratch, prefixes.SEQUENCE, exists, T)
    first = _ranked(scratch, prefixes.FIRST_TOKEN, exists, T)
    queries = _ranked(scratch, prefixes.QUERIES, exists, T)
    keys = _ranked(scratch, prefixes.KEYS, exists, T)
    own_tiles, kv_offset = tl.cdiv(queries, size), sequence * step.table_stride

    # Prefixes are split to fill the chip by themselves. Their members' combines come first.
    prefix_splits, prefix_jobs, combine, shared_tokens = index * 0, index * 0, index * 0, size * 0
    if tl.max(shared) > 0:
        leader = _ranked(scratch, prefixes.LEADER, shared > 0, T)
        group_tokens = _ranked(
            scratch, prefixes.GROUP_TOKENS, (shared > 0) & (leader == sequence), T
        )
        group_tiles, kv_tiles = tl.cdiv(group_tokens, size), tl.cdiv(shared, tiling.tile_keys)
        prefix_splits, _ = count_splits(group_tiles, kv_tiles, kv_tiles.to(tl.float32), wave)
        prefix_splits = tl.where(shared > 0, prefix_splits, 0)
        fits = _fits(own_tiles + group_tiles * prefix_splits, queries, prefix_splits + 1, tiling)
        shared, prefix_splits = shared * fits, prefix_splits * fits
        group_tokens, prefix_jobs = group_tokens * fits, group_tiles * prefix_splits
        group_starts, shared_tokens = (
            tl.cumsum(group_tokens, 0) - group_tokens,
            tl.sum(group_tokens),
        )
        tl.store(scratch + GROUP_COMBINES * T.width + sequence, group_starts, group_tokens > 0)
        record = scratch + JOBS * T.width + index * JOB_INTS
        tile = -1, group_tokens, PREFIX_POSITION, 0, shared, kv_offset, group_starts, 0
        store_row(record, tile + (prefix_splits,), group_tokens > 0)  # noqa: RUF005
        tl.debug_barrier()
        combine = tl.load(scratch + GROUP_COMBINES * T.width + leader, shared > 0, 0)
        combine += _ranked(scratch, prefixes.GROUP_OFFSET, shared > 0, T)

    position, tile_tokens = keys - queries, tl.minimum(queries, size)
    row, rest = tl.where(queries > 0, first, -1), queries - tile_tokens
    _, _, of_first = seen_keys(work, row, position, tile_tokens, shared, keys, rule, tiling)
    _, _, of_last = seen_keys(
        work, row + rest, position + rest, tile_tokens, shared, keys, rule, tiling
    )
    longest, mean = tl.maximum(of_first, of_last), (of_first + of_last) * 0.5
    groups, ctas = size * 0, tiling.ctas
    if (costs.decode > 0) & (shared_tokens == 0):
        is_decode = queries <= decode.max_queries
        groups = decode_groups(is_decode, queries, mean, decode.groups, tiling, costs)
        if groups > 0:
            ctas = tl.maximum(ctas * (decode.groups - groups) // decode.groups, 1)
            tl.store(work + TILE_CTAS, ctas)
            queries, longest = tl.where(is_decode, 0, queries), tl.where(is_decode, 0, longest)
            own_tiles, wave = tl.cdiv(queries, size), ctas / tiling.kv_heads
    is_staggered = (tiling.staggered_tiles > 0) & (shared_tokens == 0) & (tl.max(queries) > size)
    if is_staggered:
        is_staggered = should_stagger(own_tiles, longest, mean, ctas, tiling)
    splits = index * 0 + 1
    if is_staggered:
        tl.store(work + STAGGERED_JOBS, ctas)
    else:
        splits, share = count_splits(own_tiles, longest, mean, wave)
        split_costs = queries * costs.partial
        splits = cheaper_splits(splits, own_tiles, longest, mean, split_costs, share, wave)
    if T.width <= MAX_SORTED:  # noqa: SIM102
        if tl.max(splits) > 1:  # splitting upsets the order
            at = _longest_first(tl.cdiv(longest, splits), T)
            first, queries, keys, kv_offset = _permuted((first, queries, keys, kv_offset), at)
            shared, prefix_splits, combine = _permuted((shared, prefix_splits, combine), at)
            splits, mean = _permuted((splits, mean), at)
            own_tiles = tl.cdiv(queries, size)
    fits = _fits(prefix_jobs + own_tiles * splits, queries, prefix_splits + splits, tiling)
    splits = tl.where(fits > 0, splits, 1)
    jobs = own_tiles * splits

    partials = prefix_splits + splits
    combined = tl.where(partials > 1, queries, 0)
    unshared = tl.where(shared > 0, 0, combined)
    combine = tl.where(shared > 0, combine, shared_tokens + tl.cumsum(unshared, 0) - unshared)
    first_split = tl.where(partials > 1, prefix_splits, -1)
    own = first, queries, keys - queries, shared, keys, kv_offset, combine, first_split, splits
    store_row(scratch + JOBS * T.width + (T.width + index) * JOB_INTS, own, exists)
    tl.store(scratch + TOKEN_ENDS * T.width + index, tl.cumsum(combined, 0))
    taken = combined * partials
    tl.store(scratch + (TOKEN_ENDS + 1) * T.width + index, tl.cumsum(taken, 0) - taken)

    read = tl.minimum(keys, 2 * rule.window_left + 2)
    order = order_jobs(work, prefix_jobs, jobs, own_tiles * mean, queries, read, step, tiling, T)
    tl.store(work + SWIZZLE_HEADS, tl.where(is_staggered, 1, order.swizzle_heads))
    combines = tl.sum(combined)
    tl.debug_barrier()
    expand_tiles(work, order, step, rule, tiling, T)
    expand_combines(work, combines, step, tiling, T)
    return order.count, combines, groups


@triton.jit
def _longest_first(lengths: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """The indices that sort them. Equals keep their order."""
    ranks = tl.sort(-tl.minimum(lengths, 1 << 20) * T.width + tl.arange(0, T.width))
    return ranks & (T.width - 1)


@triton.jit
def _permuted(vectors: tl.tuple, indices: tl.tensor) -> tl.tuple:
    permuted = ()
    for i in tl.static_range(len(vectors)):
        permuted += (tl.gather(vectors[i], indices, 0),)  # type: ignore[assignment]
    return permuted


@triton.jit
def _fits(jobs: tl.tensor, queries: tl.tensor, partials: tl.tensor, tiling: Tiling) -> tl.tensor:
    """1 if the work list and the scratch memory have room, else 0."""
    needed = tl.sum(tl.where(partials > 1, queries.to(tl.int64) * partials, 0))
    return ((tl.sum(jobs) <= tiling.max_tiles) & (needed <= tiling.max_partials)).to(tl.int32)

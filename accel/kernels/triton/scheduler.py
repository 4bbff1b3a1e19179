"""Device code: the scheduler's second kernel. One program writes the whole work list.

It decides for each sequence, with all of them in one vector, and then expands those decisions into
work tiles and combines. A *job* is a sequence's own keys, or the prefix of the group that it leads.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from accel.attn.batch import MAX_TOKENS
from accel.kernels.schedule import host, stream_k, tiles, worklist
from accel.kernels.triton import prefixes
from accel.kernels.triton.prefixes import MIN_SHARED_KEYS, Step, load_lengths
from accel.kernels.triton.split_kv import COMBINE_COST, cheaper_splits, count_splits, tail_splits
from accel.kernels.triton.visibility import Rule, first_key, key_end

HEADER_INTS = tl.constexpr(worklist.HEADER_INTS)
NUM_TILES = tl.constexpr(worklist.NUM_TILES)
NUM_COMBINES = tl.constexpr(worklist.NUM_COMBINES)
SWIZZLE_HEADS = tl.constexpr(worklist.SWIZZLE_HEADS)
RANGE_TILES = tl.constexpr(worklist.RANGE_TILES)
FIRST_TOKEN = tl.constexpr(worklist.FIRST_TOKEN)
END_TOKEN = tl.constexpr(worklist.END_TOKEN)
MAX_QUERIES = tl.constexpr(worklist.MAX_QUERIES)
TILE_INTS = tl.constexpr(tiles.TILE_INTS)
TOLERATED_SURPLUS = tl.constexpr(stream_k.TOLERATED_SURPLUS)
COMBINES_PER_KV_TILE = tl.constexpr(stream_k.COMBINES_PER_KV_TILE)
PREFILL_ENDS_AT = tl.constexpr(host.PREFILL_ENDS_AT)
PREFIX_UNIT = tl.constexpr(64)  # keys: a prefix ends where any kernel can start a KV tile
PREFIX_POSITION = tl.constexpr(MAX_TOKENS)  # so that no tree begins inside a prefix
AT_ONCE = tl.constexpr(256)  # work tiles or combines
MAX_SORTED = tl.constexpr(256)  # sequences; more would be slow to sort, and gain little by it

# Scratch, in units of `T.width` ints, after the first kernel's arrays.
GROUP_COMBINES = tl.constexpr(prefixes.RANKED_ARRAYS)  # by leader: its group's first combine
JOB_ENDS = GROUP_COMBINES + 1  # running totals of work tiles: prefixes, prefills, others, padding
TOKEN_ENDS = JOB_ENDS + 4  # running totals of combined tokens, then each one's first partial
JOBS = TOKEN_ENDS + 2  # a record for each prefix, then one for each sequence
# The fields of a work tile for the whole job, its splits, and how many work tiles take those.
JOB_INTS = tl.constexpr(10)
SCRATCH_ARRAYS = JOBS.value + 2 * JOB_INTS.value


class Tiling(NamedTuple):
    """The tile kernel's geometry, and the room for its work. Without that kernel, no tile fits."""

    tile_tokens: tl.tensor
    tile_keys: tl.tensor
    kv_heads: tl.tensor
    ctas: tl.tensor
    l2_keys: tl.tensor  # of one KV head, that stay in the L2 cache
    is_8_bit: tl.tensor  # 1 or 0, of the cache
    max_tiles: tl.tensor
    max_partials: tl.tensor
    combines_at: tl.tensor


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
    partial_cost: tl.tensor,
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
    if needs_tiles:
        count, combines = _list_tiles(work, shared, step, rule, tiling, partial_cost, T)
    elif decode.max_queries > 0:
        first_seen = first_key(rule, work, tl.where(queries > 0, rows, -1), keys - queries)
        read = keys - first_seen // decode.box_keys * decode.box_keys
        range_tiles = _list_sequences(work, first_token, queries, keys, read, step, decode, T)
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
    read: tl.tensor,
    step: Step,
    decode: StreamK,
    T: tl.constexpr,
) -> tl.tensor:
    """As `schedule/stream_k.py` does. Gives the KV tiles of a range."""
    index = tl.arange(0, T.width)
    kv_tiles = tl.where(queries > 0, tl.maximum(tl.cdiv(read, decode.tile_keys), 1), 0)
    tile_ends, token_ends = tl.cumsum(kv_tiles, 0), first_token + tl.cumsum(queries, 0)
    rows, exists = work + decode.sequences_at + 4 * index, index < step.sequences
    tl.store(work + decode.sequences_at, 0)
    tl.store(work + decode.sequences_at + 1, first_token)
    tl.store(rows + 2, keys, exists)
    tl.store(rows + 3, index * step.table_stride, exists)
    tl.store(rows + 4, tile_ends, exists)  # a sequence's ends are the next one's starts
    tl.store(rows + 5, token_ends, exists)

    longest = tl.maximum(tl.max(kv_tiles), 1)
    least = tl.sqrt((longest // COMBINES_PER_KV_TILE).to(tl.float32) + 0.5).to(tl.int32)
    size = tl.maximum(tl.maximum(tl.cdiv(tl.max(tile_ends), decode.groups), least), 1)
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
def _kv_tiles(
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


@triton.jit
def _list_tiles(
    work: tl.tensor,
    shared: tl.tensor,
    step: Step,
    rule: Rule,
    tiling: Tiling,
    partial_cost: tl.tensor,
    T: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """As `schedule/host.py` does. Gives the counts of work tiles and of combines."""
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
        _store_row(record, tile + (prefix_splits, group_tiles), group_tokens > 0)  # noqa: RUF005
        tl.debug_barrier()
        combine = tl.load(scratch + GROUP_COMBINES * T.width + leader, shared > 0, 0)
        combine += _ranked(scratch, prefixes.GROUP_OFFSET, shared > 0, T)

    position, tile_tokens = keys - queries, tl.minimum(queries, size)
    row, rest = tl.where(queries > 0, first, -1), queries - tile_tokens
    _, _, of_first = _kv_tiles(work, row, position, tile_tokens, shared, keys, rule, tiling)
    _, _, of_last = _kv_tiles(
        work, row + rest, position + rest, tile_tokens, shared, keys, rule, tiling
    )
    longest, mean = tl.maximum(of_first, of_last), (of_first + of_last) * 0.5
    splits, share = count_splits(own_tiles, longest, mean, wave)
    splits = cheaper_splits(splits, own_tiles, longest, mean, queries * partial_cost, share, wave)
    split_tiles = own_tiles
    if tl.max(splits) > 1:
        if T.width <= MAX_SORTED:  # splitting upsets the order
            at = _longest_first(tl.cdiv(longest, splits), T)
            first, queries, keys, kv_offset = _permuted((first, queries, keys, kv_offset), at)
            shared, prefix_splits, combine = _permuted((shared, prefix_splits, combine), at)
            splits, mean = _permuted((splits, mean), at)
            own_tiles = tl.cdiv(queries, size)
            split_tiles = own_tiles
    elif (tiling.is_8_bit > 0) & (shared_tokens == 0) & (tl.max(queries) > size):
        shortest, cost = tl.minimum(of_first, of_last), size * partial_cost
        splits, split_tiles = tail_splits(
            own_tiles, longest, shortest, cost, tiling.kv_heads, tiling.ctas
        )
    split_tokens = tl.minimum(queries, split_tiles * size)
    jobs = own_tiles + split_tiles * (splits - 1)
    fits = _fits(prefix_jobs + jobs, split_tokens, prefix_splits + splits, tiling)
    splits, jobs = tl.where(fits > 0, splits, 1), tl.where(fits > 0, jobs, own_tiles)

    partials = prefix_splits + splits
    combined = tl.where(partials > 1, split_tokens, 0)
    unshared = tl.where(shared > 0, 0, combined)
    combine = tl.where(shared > 0, combine, shared_tokens + tl.cumsum(unshared, 0) - unshared)
    first_split = tl.where(partials > 1, prefix_splits, -1)
    tile = first, queries, keys - queries, shared, keys, kv_offset, combine, first_split
    job = tile + (splits, split_tiles)  # noqa: RUF005
    _store_row(scratch + JOBS * T.width + (T.width + index) * JOB_INTS, job, exists)
    tl.store(scratch + TOKEN_ENDS * T.width + index, tl.cumsum(combined, 0))
    taken = combined * partials
    tl.store(scratch + (TOKEN_ENDS + 1) * T.width + index, tl.cumsum(taken, 0) - taken)

    read = tl.minimum(keys, 2 * rule.window_left + 2)
    order = _order_jobs(work, prefix_jobs, jobs, own_tiles * mean, queries, read, step, tiling, T)
    has_tail = (tl.max(own_tiles - split_tiles) > 0) & (tl.max(splits) > 1)  # it must stay last
    tl.store(work + SWIZZLE_HEADS, tl.where(has_tail, tiling.kv_heads, order.swizzle_heads))
    combines = tl.sum(combined)
    tl.debug_barrier()
    _expand_tiles(work, order, step, rule, tiling, T)
    _expand_combines(work, combines, step, tiling, T)
    return order.count, combines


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


class Order(NamedTuple):
    """Prefixes start first. The prefills' work tiles are then spread among the first others."""

    count: tl.tensor
    prefixes: tl.tensor
    prefills: tl.tensor
    among: tl.tensor
    swizzle_heads: tl.tensor


@triton.jit
def _order_jobs(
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
def _expand_tiles(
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
        first, tokens, position, begin, end, kv_offset, combine, first_split = _load(job, 8, exists)
        splits, split_tiles = _load(job + TILE_INTS, 2, exists)

        # A job's last tokens come first, and its last work tiles are the split ones.
        within -= tl.cdiv(tokens, tiling.tile_tokens) - split_tiles
        splits, first_split = tl.where(within < 0, 1, splits), tl.where(within < 0, -1, first_split)
        skipped = (split_tiles - 1 - within // splits) * tiling.tile_tokens
        tokens, position = tl.minimum(tokens - skipped, tiling.tile_tokens), position + skipped
        first = tl.where(exists & (first >= 0), first + skipped, -1)
        begin, end, kv_tiles = _kv_tiles(work, first, position, tokens, begin, end, rule, tiling)
        split, whole, spare = within % splits, kv_tiles // splits, kv_tiles % splits
        begin += (split * whole + tl.minimum(split, spare)) * tiling.tile_keys
        end = tl.minimum(end, begin + (whole + (split < spare)) * tiling.tile_keys)
        split = tl.where(first_split < 0, -1, first_split + split)
        tile = first, tokens, position, begin, end, kv_offset, combine + skipped, split
        _store_row(work + HEADER_INTS + _place(item, order) * TILE_INTS, tile, exists)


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
def _expand_combines(
    work: tl.tensor, count: tl.tensor, step: Step, tiling: Tiling, T: tl.constexpr
) -> None:
    scratch = work + step.scratch_at
    for start in range(0, count, AT_ONCE):
        item = start + tl.arange(0, AT_ONCE)
        exists = item < count
        found, within = _search(scratch + TOKEN_ENDS * T.width, item, T.log_width)
        job = scratch + JOBS * T.width + (T.width + found) * JOB_INTS
        first, _, _, _, _, _, combine, first_split, splits = _load(job, 9, exists)
        first_partial = tl.load(scratch + (TOKEN_ENDS + 1) * T.width + found, exists, 0)
        partials = first_split + splits
        record = first + within, first_partial + within * partials, partials
        _store_row(work + tiling.combines_at + (combine + within) * 4, record, exists)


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
def _load(job: tl.tensor, COUNT: tl.constexpr, exists: tl.tensor) -> tl.tuple:
    fields = ()
    for i in tl.static_range(COUNT):
        fields += (tl.load(job + i, exists, 1),)  # type: ignore[assignment]
    return fields


@triton.jit
def _store_row(row: tl.tensor, fields: tl.tuple, exists: tl.tensor) -> None:
    for i in tl.static_range(len(fields)):
        tl.store(row + i, fields[i], exists)

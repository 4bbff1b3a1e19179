"""Device code: the rules of `schedule/split_kv.py`, with one count for all tiles of a sequence.

Vectors have an entry for each sequence, longest first. Costs are in KV tiles.
"""

import triton
import triton.language as tl

from accel.kernels.schedule import split_kv as rules

COMBINE_COST = tl.constexpr(rules.COMBINE_COST)
JOB_COST = tl.constexpr(rules.JOB_COST)
MAX_TAIL_SPLITS = tl.constexpr(rules.MAX_TAIL_SPLITS)
MIN_SPLIT_TILES = tl.constexpr(rules.MIN_SPLIT_TILES)
SPLITS_PER_CTA = tl.constexpr(rules.SPLITS_PER_CTA)
COSTLY_SPLIT = tl.constexpr(rules.COSTLY_SPLIT)
TOLERATED_IMBALANCE = tl.constexpr(rules.TOLERATED_IMBALANCE)
ONE_WAVE_IMBALANCE = tl.constexpr(rules.ONE_WAVE_IMBALANCE)


@triton.jit
def count_splits(
    tiles: tl.tensor, longest: tl.tensor, mean: tl.tensor, wave: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The splits of each sequence, and a CTA's even share of the work.

    `longest` and `mean` are the KV tiles of its work tiles. `wave` work tiles run at once. The
    result follows from `longest` alone, also for an entry that has no tiles.
    """
    share = tl.maximum(tl.sum(tiles * mean) / wave, 1.0)
    splits = tl.full(tiles.shape, 1, tl.int32)
    unsplit = _makespan(tiles, longest, mean, wave)
    if (wave > 1) & (unsplit > share * TOLERATED_IMBALANCE + COMBINE_COST):
        even = tl.maximum((longest / share + 1e-4).to(tl.int32), 1)
        is_level = (
            tl.max(tl.where(tiles > 0, longest / even, 0.0)) <= share * ONE_WAVE_IMBALANCE + 1
        )
        size = tl.maximum((share / SPLITS_PER_CTA).to(tl.int32) + 1, MIN_SPLIT_TILES)
        small = tl.maximum(tl.cdiv(longest, size), 1)
        splits = tl.where(is_level & (tl.sum(tiles * even) <= wave), even, small)
    return splits, share


@triton.jit
def cheaper_splits(
    splits: tl.tensor,
    tiles: tl.tensor,
    longest: tl.tensor,
    mean: tl.tensor,
    costs: tl.tensor,
    share: tl.tensor,
    wave: tl.tensor,
) -> tl.tensor:
    """Fewer splits where partials would cost more than they save. `costs` are of one split."""
    is_large = costs * wave > tiles * COSTLY_SPLIT
    is_costly = (splits > 1) & is_large
    if tl.max(is_costly.to(tl.int32)) > 0:
        large_tiles = tl.where(is_large, tiles, 0)
        best, least = splits, share * float("inf")
        for divisor in tl.static_range(3):  # none, half and all; the first wins a tie
            option = tl.where(is_costly, tl.cdiv(splits, 3 - divisor) if divisor else 1, splits)
            # Splitting upsets the order, so each entry takes the shortest length up to it.
            lengths = tl.where(is_large, mean / option, tl.max(mean))
            shortest = tl.associative_scan(lengths, 0, _minimum)
            time = _makespan(large_tiles * option, tl.cdiv(longest, option), shortest, wave)
            partials = tl.sum(tl.where(option > 1, costs * option, 0.0))
            time = tl.maximum(time, share) + tl.where(partials > 0, partials + COMBINE_COST, 0.0)
            best, least = tl.where(time < least, option, best), tl.minimum(time, least)
        splits = best
    return splits


@triton.jit
def tail_splits(
    tiles: tl.tensor,
    longest: tl.tensor,
    shortest: tl.tensor,
    tile_cost: tl.tensor,
    heads: tl.tensor,
    ctas: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    """Each sequence's splits, and how many of its last work tiles take them.

    Of tiles of about one length, it splits those of a last wave that would leave CTAs idle.
    `tile_cost` is that of one split of a work tile.
    """
    count, length = tl.sum(tiles), tl.max(longest)
    last = tl.cdiv(count * heads % ctas, heads)
    is_level = tl.min(tl.where(tiles > 0, shortest, length)) * ONE_WAVE_IMBALANCE >= length
    options = tl.arange(0, MAX_TAIL_SPLITS) + 1
    jobs = last * options * heads
    time = tl.cdiv(jobs, ctas) * (length / options + JOB_COST)
    time += tl.where(options > 1, options * last * tile_cost + COMBINE_COST, 0.0)
    may = (jobs <= ctas * SPLITS_PER_CTA) & (options * MIN_SPLIT_TILES <= length)
    time = tl.where(may, time, float("inf"))
    best = tl.min(tl.where(time == tl.min(time), options, MAX_TAIL_SPLITS))
    best = tl.where(is_level & (count * heads >= ctas), best, 1)
    in_tail = tl.minimum(tl.maximum(tl.cumsum(tiles, 0) - (count - last), 0), tiles)
    return tl.where(in_tail > 0, best, 1), in_tail


@triton.jit
def _makespan(tiles: tl.tensor, longest: tl.tensor, mean: tl.tensor, wave: tl.tensor) -> tl.tensor:
    """Work tiles that fill `w` waves take `w` times as long as the shortest of them."""
    waves = tl.ceil(tl.cumsum(tiles, 0) / wave - 1e-4)
    return tl.max(tl.where(tiles > 0, tl.maximum(waves * mean, longest), 0.0))


@triton.jit
def _minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b)

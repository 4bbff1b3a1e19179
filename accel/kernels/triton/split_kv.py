"""Device code: the rules of `schedule/split_kv.py` and `mixed.py`.

Vectors have an entry for each sequence, longest first, which holds for all its work tiles. Costs
are in KV tiles.
"""

import triton
import triton.language as tl

from accel.kernels.schedule import mixed
from accel.kernels.schedule import split_kv as rules
from accel.kernels.triton.arguments import Costs
from accel.kernels.triton.jobs import Tiling

JOB_COST = tl.constexpr(rules.JOB_COST)
COMBINE_COST = tl.constexpr(rules.COMBINE_COST)
STAGGER_COST = tl.constexpr(rules.STAGGER_COST)
STAGGER_IMBALANCE = tl.constexpr(rules.STAGGER_IMBALANCE)
IN_WORK_TILES = tl.constexpr(mixed.IN_WORK_TILES)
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
def should_stagger(
    tiles: tl.tensor, longest: tl.tensor, mean: tl.tensor, ctas: tl.tensor, tiling: Tiling
) -> tl.tensor:
    count = tl.sum(tiles)
    jobs, length = count * tiling.kv_heads, tl.sum(tiles * mean) / tl.maximum(count, 1)
    most = tl.minimum(length * STAGGER_IMBALANCE, tiling.staggered_tiles * 1.0)
    is_level = tl.max(tl.where(tiles > 0, longest, 0)) <= most
    idle = tl.cdiv(jobs, ctas) * ctas - jobs
    return (jobs > ctas) & is_level & (idle * length > ctas * STAGGER_COST)


@triton.jit
def decode_groups(
    is_decode: tl.tensor,
    queries: tl.tensor,
    mean: tl.tensor,
    groups: tl.tensor,
    tiling: Tiling,
    costs: Costs,
) -> tl.tensor:
    """How many CTA groups take a mixed step's decodes. It may be none."""
    tiles, lengths = tl.cdiv(queries, tiling.tile_tokens), mean + JOB_COST
    paces = (tiles * costs.fixed_tokens + queries) / (costs.fixed_tokens + tiling.tile_tokens)
    decodes = tl.sum(tl.where(is_decode, tiles * lengths, 0.0)) * costs.decode
    others = tl.sum(tl.where(is_decode, 0.0, paces * lengths))
    share = groups * decodes / tl.maximum(decodes + others, 1.0)
    fewer = tl.maximum(tl.minimum(share.to(tl.int32), groups - 1), 1)
    more = tl.maximum(tl.minimum(fewer + 1, groups - 1), 1)
    count = tl.where(decodes * (groups - more) > others * fewer, more, fewer)
    time = tl.maximum(decodes / count, others / tl.maximum(groups - count, 1))
    gains = time * groups < others + decodes * IN_WORK_TILES
    return tl.where(gains & (groups > 1) & (others > 0), count, 0)


@triton.jit
def _makespan(tiles: tl.tensor, longest: tl.tensor, mean: tl.tensor, wave: tl.tensor) -> tl.tensor:
    """Work tiles that fill `w` waves take `w` times as long as the shortest of them."""
    waves = tl.ceil(tl.cumsum(tiles, 0) / wave - 1e-4)
    return tl.max(tl.where(tiles > 0, tl.maximum(waves * mean, longest), 0.0))


@triton.jit
def _minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b)

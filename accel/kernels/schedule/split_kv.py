"""How to fill the chip: into how many ranges to split a work tile's keys, or whether to stagger.

Costs are in KV tiles, each about a microsecond on an H100.
"""

import math
from functools import lru_cache

import numpy as np

from accel.attn.spec import AttentionSpec
from accel.kernels.schedule.tiles import KEY_BEGIN, KEY_END, SPLIT, Geometry
from accel.utils.index import Ints, cdiv

COMBINE_COST = 3  # of the second kernel
JOB_COST = 1.5  # to start and end a work tile for one head
FIXED_ROWS = 180  # a KV tile takes as long as its query rows and this many more
PARTIAL_BYTES_PER_KV_TILE = 1.2e6  # that the chip writes and then combines in that time
MIN_SPLIT_TILES = 2
SPLITS_PER_CTA = 2
MAX_SPLIT_WAVES = 4
STAGGER_COST = 5  # of one more job for each CTA, and of saving and loading its state
STAGGER_IMBALANCE = 1.3  # of the longest job over the mean
COSTLY_SPLIT = 3  # a split whose partials cost its CTA less than this is not weighed
TOLERATED_IMBALANCE = 1.06
ONE_WAVE_IMBALANCE = 1.15


def partial_cost(spec: AttentionSpec) -> float:
    """What one token's partial adds to the whole launch."""
    return 4 * spec.num_heads * spec.value_head_size / PARTIAL_BYTES_PER_KV_TILE


def count_splits(kv_tiles: Ints, heads: int, ctas: int) -> Ints | None:
    """The splits of each work tile of a ragged step, or `None` if splitting would not pay."""
    longest_first = sorted(kv_tiles.tolist(), reverse=True)
    share = sum(longest_first) * heads / ctas
    unsplit = _makespan(longest_first, heads, ctas)
    if unsplit <= max(share, 1) * TOLERATED_IMBALANCE + COMBINE_COST:
        return None
    if len(kv_tiles) * heads <= ctas:
        even = [(each, int(each / max(share, 1) + 1e-6) or 1) for each in kv_tiles.tolist()]
        splits = [count for _, count in even]
        longest = max([each / count for each, count in even])
        if longest <= share * ONE_WAVE_IMBALANCE + 1 and sum(splits) * heads <= ctas:
            return np.array(splits) if max(splits) > 1 else None
    size = max(int(share / SPLITS_PER_CTA) + 1, MIN_SPLIT_TILES)
    return None if longest_first[0] <= size else np.maximum(cdiv(kv_tiles, size), 1)


def cheaper_splits(
    splits: Ints, kv_tiles: Ints, tokens: Ints, heads: int, geometry: Geometry
) -> Ints | None:
    """Fewer splits for tiles of many tokens, if their partials would cost more than they save."""
    costs = tokens * geometry.partial_cost
    is_costly = (splits > 1) & (costs * geometry.ctas > COSTLY_SPLIT * heads)
    if not np.count_nonzero(is_costly):
        return splits

    def time(option: Ints) -> float:
        lengths = sorted((-(-kv_tiles // option)).repeat(option).tolist(), reverse=True)
        even = sum(lengths) * heads / geometry.ctas
        partials = (costs * option)[option > 1].sum()
        longest = _makespan(lengths, heads, geometry.ctas)
        return float(max(even, longest) + (partials and partials + COMBINE_COST))

    best = min((np.where(is_costly, n, splits) for n in (1, (splits + 1) // 2, splits)), key=time)
    return best if np.count_nonzero(best > 1) else None


def should_stagger(jobs: int, mean: float, longest: int, geometry: Geometry) -> bool:
    """Whether jobs of about one length have a last wave that would leave CTAs idle for long."""
    is_level = longest <= min(mean * STAGGER_IMBALANCE, geometry.staggered_tiles)
    idle = -jobs % geometry.ctas
    return jobs > geometry.ctas and is_level and idle * mean > STAGGER_COST * geometry.ctas


def _makespan(longest_first: list[int], heads: int, ctas: int) -> int:
    """A lower bound on the time: of the `w * ctas + 1` longest jobs, some CTA must run `w + 1`."""
    firsts = range(0, len(longest_first) * heads, ctas)
    return max([wave * longest_first[at // heads] for wave, at in enumerate(firsts, 1)])


def split_tiles(tiles: Ints, kv_tiles: Ints, splits: Ints, tile_keys: int) -> tuple[Ints, Ints]:
    """A work tile for each split, and their KV tiles. `SPLIT` holds each first split's number."""
    tiles = tiles.repeat(splits, 1)
    index = np.arange(tiles.shape[1]) - (splits.cumsum() - splits).repeat(splits)
    kv_tiles, splits = kv_tiles.repeat(splits), splits.repeat(splits)
    before = kv_tiles * index
    first, end = before // splits, (before + kv_tiles) // splits
    begins, ends, numbers = tiles[KEY_BEGIN], tiles[KEY_END], tiles[SPLIT]
    np.minimum(ends, begins + end * tile_keys, out=ends)
    begins += first * tile_keys
    numbers += index
    return tiles, end - first


def one_wave_splits(jobs: int, kv_tiles: int, ctas: int) -> int:
    """For equal lengths and a fixed tile: as many splits as there are idle CTAs for."""
    splits = min(ctas // jobs, kv_tiles // MIN_SPLIT_TILES)
    return splits if splits > 1 and kv_tiles - kv_tiles // splits > COMBINE_COST else 1


@lru_cache(256)
def best_tiling(
    spec: AttentionSpec, geometry: Geometry, batch: int, queries: int, keys: int
) -> tuple[int, int]:
    """For equal lengths and a tile that may shrink by 64 rows at a time: its tokens and splits.

    The largest tile is the most efficient, but when there are few, smaller ones fill the chip.
    """
    group, max_tokens, ctas = spec.group_size, geometry.tile_tokens, geometry.ctas
    span = min(keys, (spec.window or keys) * (1 if spec.is_causal else 2) + max_tokens)
    kv_tiles = cdiv(span, geometry.tile_keys)
    is_triangle = spec.is_causal and span == keys and 2 * queries > keys
    mean_kv_tiles = kv_tiles * (1 - min(queries, keys) / (2 * keys)) if is_triangle else kv_tiles
    max_rows = cdiv(max_tokens * group, 64) * 64
    options = []
    for rows in range(max_rows, group - 1, -64):
        tokens = rows // group
        jobs = batch * spec.num_kv_heads * cdiv(queries, tokens)
        pace = (FIXED_ROWS + min(rows, queries * group)) / (FIXED_ROWS + max_rows)
        staggers = span == keys and should_stagger(jobs, kv_tiles, kv_tiles, geometry)
        filling = (min(n * ctas // jobs, kv_tiles) or 1 for n in range(1, MAX_SPLIT_WAVES + 1))
        for splits in {1, *filling}:
            waves, longest = jobs * splits / ctas, cdiv(kv_tiles, splits) + JOB_COST
            if is_triangle:
                cost = pace * max(longest, waves * (mean_kv_tiles / splits + JOB_COST))
            elif splits == 1 and staggers:
                cost = pace * (waves * longest + STAGGER_COST)
            else:
                cost = pace * math.ceil(waves) * longest
            if splits > 1:
                cost += COMBINE_COST + splits * batch * queries * geometry.partial_cost
            options.append((cost, splits, -tokens))
    _, splits, negated_tokens = min(options)
    return -negated_tokens, splits

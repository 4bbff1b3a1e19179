"""How many queries to put in a work tile, and into how many splits to divide its keys.

The largest tile is the most efficient, but when there are few tiles, smaller ones or splits fill
the chip better. Costs are in KV tiles of the largest work tile, about a microsecond on an H100.
"""

import math
from functools import lru_cache

from accel.attn.spec import AttentionSpec
from accel_cuda.kernels.entries import MERGE_STEPS as COMBINE_COST
from accel_cuda.kernels.sm90.traits import TILE_KEYS

MAX_SPLIT_WAVES = 4
JOB_COST = 1.5  # to start and end one
FIXED_ROWS = 180  # a KV tile takes as long as its query rows and this many more
PARTIAL_BYTES_PER_KV_TILE = 1.2e6  # that the chip writes and then combines in that time


def partial_cost(spec: AttentionSpec) -> float:
    """What one token's partial adds to the whole launch."""
    return 4 * spec.num_heads * spec.value_head_size / PARTIAL_BYTES_PER_KV_TILE


@lru_cache(256)
def best_tiling(
    spec: AttentionSpec, max_tokens: int, ctas: int, batch: int, queries: int, keys: int
) -> tuple[int, int]:
    """The tokens of a work tile and its number of splits, for sequences of one length."""
    group, per_partial = spec.group_size, partial_cost(spec)
    span = min(keys, (spec.window or keys) * (1 if spec.is_causal else 2) + max_tokens)
    kv_tiles = -(-span // TILE_KEYS)
    is_triangle = spec.is_causal and span == keys and 2 * queries > keys
    mean_kv_tiles = kv_tiles * (1 - min(queries, keys) / (2 * keys)) if is_triangle else kv_tiles
    max_rows = -(-max_tokens * group // 64) * 64
    options = []
    for rows in range(max_rows, group - 1, -64):
        tokens = rows // group
        jobs = batch * spec.num_kv_heads * -(-queries // tokens)
        pace = (FIXED_ROWS + min(rows, queries * group)) / (FIXED_ROWS + max_rows)
        filling = (min(n * ctas // jobs, kv_tiles) or 1 for n in range(1, MAX_SPLIT_WAVES + 1))
        for splits in {1, *filling}:
            waves, longest = jobs * splits / ctas, -(-kv_tiles // splits) + JOB_COST
            if is_triangle:
                cost = pace * max(longest, waves * (mean_kv_tiles / splits + JOB_COST))
            else:
                cost = pace * math.ceil(waves) * longest
            if splits > 1:
                cost += COMBINE_COST + splits * batch * queries * per_partial
            options.append((cost, splits, -tokens))
    _, splits, negated_tokens = min(options)
    return -negated_tokens, splits

"""How many queries to put in a tile, and whether to cut its keys.

The largest tile is the most efficient, but when there are few tiles, smaller ones or pieces fill
the chip better. Costs are in steps of the largest tile, about a microsecond on an H100.
"""

import math
from functools import lru_cache

from accel.attn.spec import AttentionSpec
from accel_cuda.kernels.entries import MERGE_STEPS, Geometry

MAX_SPLIT_WAVES = 4
ITEM_STEPS = 1.5  # to start and end one
FIXED_ROWS = 180  # a step takes as long as its rows and this many more
PARTIAL_BYTES_PER_STEP = 1.2e6  # that the chip writes and then merges


def token_steps(spec: AttentionSpec) -> float:
    """What one token's partial result adds to the whole launch."""
    return 4 * spec.num_heads * spec.value_head_size / PARTIAL_BYTES_PER_STEP


@lru_cache(256)
def best_tiling(
    spec: AttentionSpec, geometry: Geometry, batch: int, queries: int, keys: int
) -> tuple[int, int]:
    """The tokens of a tile and its pieces, for sequences of one length."""
    group, most_tokens, workers = spec.group_size, geometry.tile_tokens, geometry.workers
    span = min(keys, (spec.window or keys) * (1 if spec.is_causal else 2) + most_tokens)
    steps = -(-span // geometry.tile_keys)
    is_triangle = spec.is_causal and span == keys and 2 * queries > keys
    mean_steps = steps * (1 - min(queries, keys) / (2 * keys)) if is_triangle else steps
    most_rows = -(-most_tokens * group // 64) * 64
    options = []
    for rows in range(most_rows, group - 1, -64):
        tokens = rows // group
        items = batch * spec.num_kv_heads * -(-queries // tokens)
        pace = (FIXED_ROWS + min(rows, queries * group)) / (FIXED_ROWS + most_rows)
        waves = range(1, MAX_SPLIT_WAVES + 1)
        for pieces in {1, *(min(count * workers // items, steps) or 1 for count in waves)}:
            turns, longest = items * pieces / workers, -(-steps // pieces) + ITEM_STEPS
            if is_triangle:
                cost = pace * max(longest, turns * (mean_steps / pieces + ITEM_STEPS))
            else:
                cost = pace * math.ceil(turns) * longest
            if pieces > 1:
                cost += MERGE_STEPS + pieces * batch * queries * geometry.token_steps
            options.append((cost, pieces, -tokens))
    _, pieces, negated_tokens = min(options)
    return -negated_tokens, pieces

"""Sharing a step of few queries out evenly, at almost no cost to the host.

The sequences' keys lie end to end, counted in *steps* of `step_keys`. A *team* of one block per
key head takes `share` of them in a row, wherever that cuts a sequence. So the host lists only
where each sequence begins. Shared prefixes are left to entries, which run first.
"""

import math

import numpy as np

from accel.attn.step import Step
from accel.attn.tables import Ints
from accel_cuda.kernels.entries import NO_ENTRIES, NO_MERGES, Geometry, Schedule, list_merges
from accel_cuda.kernels.prefixes import find_sharing

# A row for each sequence, and a last one that holds the totals of the first two.
(
    FIRST_STEP,
    FIRST_TOKEN,
    KEYS,  # these two leave out a shared prefix
    KEY_SOURCE,
    FIRST_SLOT,  # of the partial results over that prefix
    SLOTS,  # for each token
) = range(6)
SEQUENCE_INTS = 8
MAX_STEPS = 1 << 30
MAX_RUN_KEYS = 32  # a window's first step begins fewer keys before it
JOINS_PER_STEP = 8  # one block joins this many teams' results in the time of a step


def most_teams(heads: int, workers: int) -> int:
    return workers // heads or 1


def teams_of(planned: Schedule) -> int:
    rows = planned.sequences
    return 0 if rows is None else -(-int(rows[-1, FIRST_STEP]) // planned.share)


def share_out(step: Step, geometry: Geometry, key_sources: Ints, step_keys: int) -> Schedule:
    heads, queries, keys = step.spec.num_kv_heads, step.query_lens, step.kv_lens
    starts, longest = step.query_starts, step.max_kv_len
    rows = np.zeros((len(keys) + 1, SEQUENCE_INTS), np.int64)
    entries, merges, slots = NO_ENTRIES, NO_MERGES, 0
    if sharing := find_sharing(step, geometry, key_sources):
        members, shared, pieces, entries, _ = sharing
        keys, key_sources = keys.copy(), key_sources.copy()
        keys[members] -= shared
        key_sources[members] += shared // step.block_size
        tokens = None if step.max_query_len == 1 else queries[members]
        merges, slots = list_merges(starts[members], tokens, pieces)
        first_slots = merges[:, 1] if tokens is None else merges[tokens.cumsum() - tokens, 1]
        rows[members, FIRST_SLOT], rows[members, SLOTS] = first_slots, pieces
    rows[:, FIRST_TOKEN], rows[:-1, KEYS], rows[:-1, KEY_SOURCE] = starts, keys, key_sources

    if step.spec.window is not None:
        longest = min(longest, step.spec.window + step.max_query_len + MAX_RUN_KEYS - 2)
        keys = np.minimum(keys, longest)
    steps = np.maximum((keys + (step_keys - 1)) // step_keys, 1)  # even no keys need an output
    if np.count_nonzero(queries) < len(queries):
        steps[queries == 0] = 0
    np.add.accumulate(steps, out=rows[1:, FIRST_STEP])
    even = -(-int(rows[-1, FIRST_STEP]) // most_teams(heads, geometry.workers))
    share = max(even, math.isqrt(longest // step_keys // JOINS_PER_STEP), 1)
    return Schedule(entries, merges, slots, heads, rows, share)

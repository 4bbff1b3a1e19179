"""Sharing a step of few queries out evenly, at almost no cost to the host.

The sequences' keys lie end to end, counted in *steps* of `step_keys`. A *team* of one block per
key head takes `share` of them in a row, wherever that cuts a sequence. So the host lists only
where each sequence begins.
"""

import math
from typing import NamedTuple

import numpy as np
from accel.attn.step import Step

from accel.attn.tables import Ints
from accel_cuda.kernels.entries import NO_ENTRIES, NO_MERGES, Schedule

# A row for each sequence, and a last one that holds the totals of the first two.
FIRST_STEP, FIRST_TOKEN, KEYS, KEY_SOURCE = range(4)
SEQUENCE_INTS = 4
MAX_STEPS = 1 << 30
MAX_RUN_KEYS = 32  # a window's first step begins fewer keys before it
TOLERATED_SURPLUS = 0.04
JOINS_PER_STEP = 8  # one block joins this many teams' results in the time of a step


class Teams(NamedTuple):
    step_keys: int
    most: int  # that run at once


def share_out(step: Step, teams: Teams, key_sources: Ints) -> Schedule:
    queries, keys, longest = step.query_lens, step.kv_lens, step.max_kv_len
    step_keys, most_teams = teams
    rows = np.zeros((len(keys) + 1, SEQUENCE_INTS), np.int64)
    rows[:, FIRST_TOKEN], rows[:-1, KEYS] = step.query_starts, keys
    rows[:-1, KEY_SOURCE] = key_sources
    if step.spec.window is not None:
        longest = min(longest, step.spec.window + step.max_query_len + MAX_RUN_KEYS - 2)
        keys = np.minimum(keys, longest)
    steps = (keys + (step_keys - 1)) // step_keys
    if np.count_nonzero(steps) + np.count_nonzero(queries) < 2 * len(steps):
        steps = np.maximum(steps, 1) * (queries > 0)  # queries with no keys still need an output
    np.add.accumulate(steps, out=rows[1:, FIRST_STEP])

    total, most_steps = rows.item(-1, FIRST_STEP), -(-longest // step_keys) or 1
    share = max(-(-total // most_teams), math.isqrt(most_steps // JOINS_PER_STEP), 1)
    if (surplus := -share % most_steps) <= share * TOLERATED_SURPLUS:
        share += surplus  # then sequences of equal length are not cut
    heads = step.spec.num_kv_heads
    return Schedule(NO_ENTRIES, NO_MERGES, 0, heads, rows, share, -(-total // share))

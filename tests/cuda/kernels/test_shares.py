"""The decode kernel's teams show each query each key once."""

import random
from itertools import pairwise

import numpy as np
import pytest

import accel
from accel_cuda.kernels import shares
from accel_cuda.kernels.entries import Geometry, reach
from accel_cuda.kernels.shares import Teams, share_out
from accel_cuda.kernels.worklist import WorkList
from tests.cuda.kernels.test_schedule import slots_visible, step_of
from tests.support import make_spec, shuffled_tables

GEOMETRY = Geometry(32, 128, 132)


def slots_seen(step, planned, step_keys, run_keys):
    """For each row of q, the cache slots that it reads, by the rules of decode.cuh."""
    (left, right), rows, seen = reach(step.spec), planned.sequences.tolist(), []
    for (first_step, token, keys, source), after in pairwise(rows):
        tokens, steps = after[shares.FIRST_TOKEN] - token, after[shares.FIRST_STEP] - first_step
        assert (steps > 0) == (tokens > 0)
        start = max(keys - tokens - left, 0) // run_keys * run_keys
        read = np.arange(start, min(start + steps * step_keys, keys))
        for position in range(keys - tokens, keys):
            shown = read[(position - left <= read) & (read <= position + right)]
            seen.append((step.tables.ids[source + shown // 16] * 16 + shown % 16).tolist())
    return [sorted(each) for each in seen]


@pytest.mark.parametrize("seed", range(120))
def test_each_key_is_seen_once(seed):
    rng = random.Random(seed)
    window = rng.choice([None, None, 1, 31, 64, 300])
    spec = make_spec("paged", rng.choice(["decoder", "encoder"]), window=window)
    query_lens = [rng.choice([1, rng.randint(0, 4)]) for _ in range(rng.randrange(10))]
    kv_lens = [rng.choice([0, 3, rng.randint(0, 1500)]) for _ in query_lens]
    tables, _ = shuffled_tables(kv_lens, 16)
    step = step_of(spec, query_lens, kv_lens, tables)
    teams = Teams(rng.choice([32, 64, 256]), rng.choice([1, 3, 16, 132]))

    planned = share_out(step, teams, step.tables.starts)

    seen = slots_seen(step, planned, teams.step_keys, rng.choice([8, shares.MAX_RUN_KEYS]))
    assert seen == list(slots_visible(spec, query_lens, kv_lens, tables))
    assert planned.teams <= teams.most
    assert planned.teams * planned.share >= planned.sequences[-1, shares.FIRST_STEP]


def listed_for(kv_lens, shared_blocks=0, heads=8):
    spec = make_spec("paged", num_heads=heads, num_kv_heads=heads)
    tables, _ = shuffled_tables(kv_lens, 16, shared_blocks)
    step = step_of(spec, [1] * len(kv_lens), kv_lens, tables)
    return WorkList(step, GEOMETRY, Teams(128, 132 // heads))


@pytest.mark.parametrize(
    ("kv_lens", "heads", "teams"),
    [([8192] * 8, 8, 16), ([30000] + [100] * 63, 8, 16), ([300], 8, 3), ([32768], 1, 52)],
)
def test_teams_fill_the_chip_unless_joining_them_would_cost_more(kv_lens, heads, teams):
    assert listed_for(kv_lens, heads=heads).schedule.teams == teams


def test_sequences_of_equal_length_are_not_cut_for_a_last_team():
    planned = listed_for([4096] * 64, heads=4).schedule
    assert (planned.share, planned.teams) == (64, 32)


def test_a_shared_prefix_is_left_to_entries():
    planned = listed_for([4096 + 20] * 16, shared_blocks=256).schedule
    assert planned.entries.size and not planned.share and not planned.teams


@pytest.mark.parametrize(("window", "has_entries"), [(None, True), (100, False)])
def test_a_list_with_a_capacity_forgets_the_sequences_that_left(window, has_entries):
    spec = make_spec("paged", window=window)
    room = accel.Capacity(sequences=4, tokens=4, max_query_len=1, max_kv_len=500)
    steps = [
        step_of(spec, [1] * len(lens), lens, shuffled_tables(lens, 16)[0], room)
        for lens in ([500, 400, 300], [90])
    ]
    listed = WorkList(steps[0], GEOMETRY, Teams(128, 16))
    listed.update(steps[1])
    rows = listed.buffer[listed.sequences_at : listed.slots_at].view(-1, shares.SEQUENCE_INTS)
    assert rows[:, :3].tolist() == [[0, 0, 90]] + [[1, 1, 0]] * 4
    assert bool(listed.max_entries) == has_entries

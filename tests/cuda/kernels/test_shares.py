"""The decode kernel's teams, and the entries before them, show each query each key once."""

import random
from itertools import pairwise

import numpy as np
import pytest

import accel
from accel_cuda.kernels import shares
from accel_cuda.kernels.entries import Geometry, reach
from accel_cuda.kernels.schedule import bounds
from accel_cuda.kernels.shares import most_teams, share_out, teams_of
from accel_cuda.kernels.worklist import WorkList
from tests.cuda.kernels.test_schedule import slots_visible, step_of
from tests.support import make_spec, shuffled_tables

GEOMETRY = Geometry(32, 128, 132)


def slots_seen(step, planned, step_keys, run_keys):
    """For each row of q, the cache slots that it reads, by the rules of decode.cuh."""

    def slots(source, keys):
        return (step.tables.ids[source + keys // 16] * 16 + keys % 16).tolist()

    partials = {}
    for first, tokens, _, begin, end, source, merge, piece, _ in planned.entries.T.tolist():
        for t, (token, first_slot, _, _) in enumerate(planned.merges[merge:][:tokens].tolist()):
            assert first in (-1, token - t) and first_slot + piece not in partials
            partials[first_slot + piece] = token, slots(source, np.arange(begin, end))
    assert sorted(partials) == list(range(planned.slots))

    (left, right), rows, seen = reach(step.spec), planned.sequences.tolist(), []
    for (first_step, token, keys, source, slot, count, _, _), after in pairwise(rows):
        tokens, steps = after[shares.FIRST_TOKEN] - token, after[shares.FIRST_STEP] - first_step
        assert (steps > 0) == (tokens > 0)
        start = max(keys - tokens - left, 0) // run_keys * run_keys
        read = np.arange(start, min(start + steps * step_keys, keys))
        for t, position in enumerate(range(keys - tokens, keys)):
            seen.append(slots(source, read[(position - left <= read) & (read <= position + right)]))
            for owner, shared in map(partials.pop, range(slot + t * count, slot + (t + 1) * count)):
                assert owner == token + t
                seen[-1] += shared
    assert not partials
    return [sorted(each) for each in seen]


@pytest.mark.parametrize("seed", range(120))
def test_each_key_is_seen_once(seed):
    rng = random.Random(seed)
    shared = rng.choice([0, 0, 16, 40])
    window = None if shared else rng.choice([None, 1, 31, 64, 300])
    spec = make_spec("paged", rng.choice(["decoder", "encoder"]), window=window)
    query_lens = [rng.choice([1, rng.randint(0, 4 * (seed % 2))]) for _ in range(rng.randrange(10))]
    kv_lens = [shared * 16 + rng.choice([0, 3, rng.randint(0, 1500)]) for _ in query_lens]
    tables, _ = shuffled_tables(kv_lens, 16, shared)
    for table in tables[::2] * (seed % 3 == 0):  # a second group, with a prefix of its own
        table[:shared] = range(10_000, 10_000 + shared)
    geometry = Geometry(rng.choice([8, 32]), 32, rng.choice([1, 3, 16, 132]))
    step, step_keys = step_of(spec, query_lens, kv_lens, tables), rng.choice([64, 256])

    planned = share_out(step, geometry, step.tables.starts, step_keys)

    seen = slots_seen(step, planned, step_keys, rng.choice([8, shares.MAX_RUN_KEYS]))
    assert seen == list(slots_visible(spec, query_lens, kv_lens, tables))
    assert teams_of(planned) <= most_teams(spec.num_kv_heads, geometry.workers)
    room = accel.Capacity(sequences=9, tokens=36, max_query_len=4, max_kv_len=2200)
    most_entries, most_slots = bounds(room, spec.num_kv_heads, geometry)
    assert planned.entries.shape[1] <= most_entries and planned.slots <= most_slots


def shared_out(kv_lens, shared_blocks=0, heads=8):
    spec = make_spec("paged", num_heads=heads, num_kv_heads=heads)
    tables, _ = shuffled_tables(kv_lens, 16, shared_blocks)
    step = step_of(spec, [1] * len(kv_lens), kv_lens, tables)
    return share_out(step, GEOMETRY, step.tables.starts, 128)


@pytest.mark.parametrize(
    ("kv_lens", "heads", "teams"),
    [([8192] * 8, 8, 16), ([30000] + [100] * 63, 8, 16), ([300], 8, 3), ([32768], 1, 52)],
)
def test_teams_fill_the_chip_unless_joining_them_would_cost_more(kv_lens, heads, teams):
    assert teams_of(shared_out(kv_lens, heads=heads)) == teams


def test_a_shared_prefix_is_left_to_entries():
    planned = shared_out([4096 + 20] * 16, shared_blocks=256)
    assert planned.sequences[:-1, shares.KEYS].tolist() == [20] * 16 and planned.entries.size


@pytest.mark.parametrize(("window", "has_entries"), [(None, True), (100, False)])
def test_a_list_with_a_capacity_forgets_the_sequences_that_left(window, has_entries):
    spec = make_spec("paged", window=window)
    room = accel.Capacity(sequences=4, tokens=4, max_query_len=1, max_kv_len=500)
    steps = [
        step_of(spec, [1] * len(lens), lens, shuffled_tables(lens, 16)[0], room)
        for lens in ([500, 400, 300], [90])
    ]
    listed = WorkList(steps[0], GEOMETRY, 128)
    listed.update(steps[1])
    rows = listed.buffer[listed.sequences_at : listed.slots_at].view(-1, shares.SEQUENCE_INTS)
    assert rows[:, :3].tolist() == [[0, 0, 90]] + [[1, 1, 0]] * 4
    assert bool(listed.max_entries) == has_entries

"""Whatever the batch, the entries show each query each of its keys exactly once."""

import random

import numpy as np
import pytest

import accel
from accel_cuda.kernels import entries as fields
from accel_cuda.kernels.entries import Geometry, count_pieces, reach
from accel_cuda.kernels.prefixes import find_sharing
from accel_cuda.kernels.schedule import bounds, schedule
from accel_cuda.kernels.sm90.heuristics import partial_cost as token_steps
from tests.support import make_spec, shuffled_tables


def step_of(spec, query_lens, kv_lens, tables, capacity=None):
    batch = accel.Batch(
        query_lens=query_lens, kv_lens=kv_lens, block_tables=tables, new_kv_lens=[0] * len(kv_lens)
    )
    return accel.get_platform("cpu").get_attn_backend(spec)._check(batch, capacity)


def scheduled(step, geometry):
    return schedule(step, geometry, step.tables.starts, find_sharing(step, geometry))


def slots_seen(step, planned):
    """For each row of q, the cache slots that the entries make it read."""
    left, right = reach(step.spec)
    seen = [[] for _ in range(step.num_tokens)]
    outputs, partials = [], []
    for first, tokens, position, begin, end, source, merge, piece, _ in planned.entries.T.tolist():
        for t in range(tokens):
            token = first + t
            if piece < 0:
                outputs.append(token)
            else:
                token, first_slot, slots, _ = planned.merges[merge + t]
                assert piece < slots and first in (-1, token - t)
                partials.append(first_slot + piece)
            keys = np.arange(max(begin, position + t - left), min(end, position + t + right + 1))
            seen[token] += (step.tables.ids[source + keys // 16] * 16 + keys % 16).tolist()
    assert sorted(partials) == list(range(planned.slots))
    assert sorted(outputs + planned.merges[:, 0].tolist()) == list(range(step.num_tokens))
    return [sorted(slots) for slots in seen]


def slots_visible(spec, query_lens, kv_lens, tables):
    for queries, keys, table in zip(query_lens, kv_lens, tables, strict=True):
        for p in range(keys - queries, keys):
            j = np.arange(keys)
            j = j[((j <= p) | (not spec.is_causal)) & (abs(p - j) < (spec.window or 10**9))]
            yield sorted((np.array(table, int)[j // 16] * 16 + j % 16).tolist())


@pytest.mark.parametrize("seed", range(150))
def test_each_key_is_seen_once(seed):
    rng = random.Random(seed)
    shared = rng.choice([0, 0, 16, 40])
    window = None if shared else rng.choice([None, 1, 50, 300])
    spec = make_spec("paged", rng.choice(["decoder", "encoder"]), window=window)
    count, most = rng.randint(0, 9), rng.choice([1, 4, 40])
    query_lens = [rng.choice([1, rng.randint(0, most)]) for _ in range(count)]
    kv_lens = [shared * 16 + rng.choice([0, 3, rng.randint(0, 1500)]) for _ in range(count)]
    tables, _ = shuffled_tables(kv_lens, 16, shared)
    for table in tables[::2] * (seed % 3 == 0):  # a second group, with a prefix of its own
        table[:shared] = range(10_000, 10_000 + shared)
    geometry = Geometry(rng.choice([1, 8, 32]), rng.choice([32, 160]), rng.choice([3, 16, 132]))
    geometry = geometry._replace(token_steps=rng.choice([0, 0.02, 0.5]))
    tokens = sum(query_lens) + rng.randint(1, 20)
    room = accel.Capacity(sequences=count or 1, tokens=tokens, max_query_len=40, max_kv_len=2200)
    step = step_of(spec, query_lens, kv_lens, tables, room if seed % 2 else None)

    planned = scheduled(step, geometry)

    padding = [[]] * (step.num_tokens - sum(query_lens))
    assert slots_seen(step, planned) == [
        *slots_visible(spec, query_lens, kv_lens, tables),
        *padding,
    ]
    most_entries, most_slots = bounds(room, spec.num_kv_heads, geometry)
    assert planned.entries.shape[1] <= most_entries and planned.slots <= most_slots


@pytest.mark.parametrize("seed", range(60))
def test_a_decode_that_takes_earlier_cuts_follows_its_own_lengths_and_tables(seed):
    rng = random.Random(seed)
    spec = make_spec("paged", rng.choice(["decoder", "encoder"]))
    geometry = Geometry(8, 32, rng.choice([3, 16, 132]))
    query_lens = [1] + [rng.choice([0, 1, 1, 4]) for _ in range(rng.randrange(5))]
    tiles = [rng.choice([0, 1, rng.randint(2, 30)]) for _ in query_lens]
    room = accel.Capacity(sequences=5, tokens=40, max_query_len=4, max_kv_len=1600)
    merges, shared = [], 37 * (seed % 3 == 0)  # blocks, which end inside a tile
    for _ in range(3):
        kv_lens = [max(32 * count - rng.randrange(12), 0) + 16 * shared for count in tiles]
        tables, _ = shuffled_tables(kv_lens, 16, shared)
        step = step_of(spec, query_lens, kv_lens, tables, room if seed % 2 else None)
        planned = scheduled(step, geometry)
        seen = slots_seen(step, planned)[: sum(query_lens)]
        assert seen == list(slots_visible(spec, query_lens, kv_lens, tables))
        merges.append(planned.merges)
    assert merges[1] is merges[2]


def test_a_shared_prefix_is_read_once():
    kv_lens = [4096 + 20] * 16
    step = step_of(make_spec("paged"), [1] * 16, kv_lens, shuffled_tables(kv_lens, 16, 256)[0])
    entries = scheduled(step, Geometry(32, 128, 132)).entries
    assert (entries[fields.KEY_END] - entries[fields.KEY_BEGIN]).sum() == 4096 + 16 * 20


@pytest.mark.parametrize(
    ("query_lens", "kv_lens", "merged_tokens"),
    [([512], [512], 0), ([512], [4096], 0), ([128], [4096], 128), ([512, 1], [1024, 30000], 1)],
)
def test_a_prefill_is_cut_only_where_that_repays_its_partial_results(
    query_lens, kv_lens, merged_tokens
):
    spec = make_spec("paged", num_heads=32, num_kv_heads=8, head_size=128)
    step = step_of(spec, query_lens, kv_lens, shuffled_tables(kv_lens, 16)[0])
    assert len(scheduled(step, Geometry(48, 64, 132, token_steps(spec))).merges) == merged_tokens


@pytest.mark.parametrize(
    ("steps", "pieces"), [([256], [16]), ([64] * 8, [2] * 8), ([8] * 256, None), ([2], None)]
)
def test_long_tiles_are_cut_to_fill_the_chip(steps, pieces):
    counted = count_pieces(np.array(steps), heads=8, workers=132)
    assert (counted if counted is None else counted.tolist()) == pieces

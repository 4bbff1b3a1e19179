"""The Hopper kernels on a GPU, with blocks that TMA cannot load."""

import math
import random

import pytest
import torch

import accel
from tests.backends.test_device_plans import Engine
from tests.cuda.kernels.test_hopper import EVERYTHING, hopper
from tests.support import assert_same, check_paged, random_inputs

pytestmark = pytest.mark.gpu
FORMS = {
    "1": {"block_size": 1},
    "12": {"block_size": 12},
    "4-wide": {"block_size": 4, "head_size": 256},
    "2-odd": {"block_size": 2, "head_size": 200, "value_head_size": 40},
    "12-window": EVERYTHING | {"block_size": 12, "head_size": 64, "window": 301},
}
STEPS = {"decode": [1, 1, 1, 1], "mixed": [150, 1, 3, 70]}
KV_LENS = [1003, 1, 130, 2049]
each_form = pytest.mark.parametrize("fields", FORMS.values(), ids=FORMS)
each_step = pytest.mark.parametrize("query_lens", STEPS.values(), ids=STEPS)


def engine_for(fields, query_lens, kv_lens):
    room = accel.Capacity(
        sequences=len(kv_lens) + 1,
        tokens=sum(query_lens),
        max_query_len=max(query_lens),
        max_kv_len=max(kv_lens),
    )
    return Engine(hopper("paged", **fields), room)


def assert_unchanged_by(spoil, engine, batch):
    q, _, _, sinks = random_inputs(engine.backend, (engine.room.tokens,), (0,))
    expected = engine.expected(batch, q, sinks)
    spoil()
    engine.plan.refresh()
    assert_same(engine.plan.run(q, None, None, engine.cache, sinks=sinks), expected)


def test_an_engines_steps_in_blocks_of_one_token():
    backend, rng = hopper("paged", num_heads=32, num_kv_heads=8, block_size=1), random.Random(0)
    kv_lens = [rng.randint(200, 8000) for _ in range(64)]
    check_paged(backend, [1] * 64, kv_lens)
    check_paged(backend, [600, 300, 900], [4000, 300, 7000])
    check_paged(backend, [512] + [1] * 64, [3000, *kv_lens])


@each_form
def test_a_prefix_that_ends_inside_a_kv_tile(fields):
    """The host's prefix ends at a block, and the device's at a multiple of 64 keys."""
    query_lens, kv_lens = [1, 3] * 24, [4200 + 3 * i for i in range(48)]
    engine, shared_blocks = engine_for(fields, query_lens, kv_lens), 4117 // fields["block_size"]
    check_paged(engine.backend, query_lens, kv_lens, shared_blocks=shared_blocks)
    batch = engine.fill(query_lens, kv_lens, shared_blocks)
    engine.plan.refresh()
    engine.check(batch, sum(query_lens))


@each_form
@each_step
def test_slots_that_no_query_sees_may_hold_nan(fields, query_lens):
    engine, size = engine_for(fields, query_lens, KV_LENS), fields["block_size"]
    batch = engine.fill(query_lens, KV_LENS)
    is_unseen = torch.ones(engine.cache.key.shape[:2], dtype=torch.bool)
    tables = engine.tensors["block_tables"].cpu().long()
    for table, queries, keys in zip(tables, query_lens, KV_LENS, strict=False):
        at = torch.arange(max(keys - queries + 1 - fields.get("window", keys), 0), keys)
        is_unseen[table[at // size], at % size] = False

    def spoil():
        engine.cache.key[is_unseen] = engine.cache.value[is_unseen] = math.nan

    assert_unchanged_by(spoil, engine, batch)


@each_step
def test_a_block_outside_the_cache_reads_as_zeros(query_lens):
    engine = engine_for(FORMS["1"], query_lens, KV_LENS)
    batch = engine.fill(query_lens, KV_LENS)
    ids, wild = engine.tensors["block_tables"][0, 7:11], [-(2**31), -1, 2**31 - 1]
    engine.cache.key[ids] = engine.cache.value[ids] = 0
    wild.append(len(engine.cache.key))
    assert_unchanged_by(lambda: ids.copy_(torch.tensor(wild)), engine, batch)


@each_step
def test_keys_and_values_in_one_tensor_with_heads_first(query_lens):
    engine = engine_for(FORMS["12"], query_lens, KV_LENS)
    both = torch.cat([engine.cache.key, engine.cache.value], -1)
    engine.cache = accel.KVCache(*both.transpose(1, 2).contiguous().transpose(1, 2).chunk(2, -1))
    batch = engine.fill(query_lens, KV_LENS)
    engine.plan.refresh()
    engine.check(batch, sum(query_lens))

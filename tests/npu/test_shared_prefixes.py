"""FIA refuses a call whose tables list more pages than the cache has. The stand-in does too."""

import pytest
import torch

import accel
from accel_npu import standin
from tests.backends.helpers import expected_for, inputs_for
from tests.npu.machines import backend_on
from tests.npu.test_graphs import captured
from tests.npu.test_operators import FIA, SMALL, names
from tests.support import assert_same, check_paged, random_cache

ROOM = accel.Capacity(sequences=16, tokens=16, max_query_len=1, max_kv_len=512)


@pytest.mark.parametrize("capacity", [None, ROOM], ids=["exact", "capacity"])
@pytest.mark.parametrize(
    "fields", [{"return_lse": True}, {"kv_dtype": torch.int8}], ids=["lse", "int8"]
)
def test_many_requests_on_one_prefix(npu, fields, capacity):
    backend = backend_on(npu, "ASCEND_FIA", **fields)
    check_paged(backend, [1] * 12, list(range(400, 412)), shared_blocks=3, capacity=capacity)


def test_they_take_as_few_calls_as_the_rule_allows_and_no_copy(simulate):
    backend = backend_on(simulate(), None, **SMALL)
    tables = [[*range(16), 16 + i] for i in range(32)]
    batch = accel.Batch(query_lens=[1] * 32, kv_lens=[2049] * 32, block_tables=tables)
    plan, cache, q = backend.plan(batch), backend.new_cache(256), inputs_for(backend, [32], [])[0]
    with standin.watch(cache.key, cache.value) as usage:
        plan.run(q, None, None, cache)
    assert names(usage) == [FIA] * 3 and not usage.cache_copies  # 544 pages, 255 a call


def test_a_table_that_repeats_a_block(npu):
    backend = backend_on(npu, "ASCEND_FIA")
    batch = accel.Batch(query_lens=[2, 1], kv_lens=[400, 9], block_tables=[[1, 0, 1, 1], [0]])
    inputs = inputs_for(backend, [3], [])[0], None, None, random_cache(backend, 2)
    assert_same(backend.plan(batch).run(*inputs), expected_for(backend, batch, *inputs))


def test_a_graph_packs_its_padding_and_refuses_a_step_that_is_still_over(npu):
    backend = backend_on(npu, "ASCEND_FIA")
    cache, q = random_cache(backend, 8), inputs_for(backend, [16], [])[0]

    def sharing(count):
        tables = [[0, 1 + i] for i in range(count)]
        return accel.Batch(query_lens=[1] * count, kv_lens=[130] * count, block_tables=tables)

    plan = backend.plan(sharing(1), ROOM)
    replay = captured(lambda: plan.run(q, None, None, cache))
    plan.update(sharing(3))  # 6 pages, and 13 rows of padding
    with pytest.raises(accel.UnsupportedError, match=r"lists 9 pages.*cache has, 8"):
        plan.update(sharing(4))
    assert_same(replay()[:3], expected_for(backend, sharing(3), q[:3], None, None, cache))

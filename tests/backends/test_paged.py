"""The cache over several steps, and the forms that block tables and lengths may take."""

import math

import pytest
import torch

import accel
from tests.backends.helpers import (
    WINDOW,
    assert_identical,
    cached_batch,
    caller,
    copy_of,
    each_kind,
    expected_for,
    inputs_for,
)
from tests.support import assert_same, check_paged, random_cache, reference_for, shuffled_tables

each_phase = pytest.mark.parametrize(
    "query_lens", [[1, 1, 1], [20, 1, 3]], ids=["decode", "prefill"]
)


def poisoned(cache):
    cache.key.fill_(math.nan), cache.value.fill_(math.nan)
    return cache


def padded(tables, filler, spare=2):
    width = max(map(len, tables)) + spare
    return torch.tensor([row + [filler] * (width - len(row)) for row in tables])


@each_kind("decoder", "window", "sinks")
def test_prefill_in_chunks_then_decode_equals_one_pass(make, kind):
    backend = make("paged", **kind)
    q, k, v, sinks = inputs_for(backend, [131], [131])
    whole = caller(reference_for(backend), [131], [131])(q, k, v, sinks=sinks)
    tables, num_blocks = shuffled_tables([131], backend.block_size)
    cache, first = backend.new_cache(num_blocks), 0
    for end in (50, 127, 128, 129, 131):
        plan = backend.plan(
            accel.Batch(query_lens=[end - first], kv_lens=[end], block_tables=tables)
        )
        rows = slice(first, end)
        expected = whole[rows] if sinks is None else (whole[0][rows], whole[1][rows])
        assert_same(plan.run(q[rows], k[rows], v[rows], cache, sinks=sinks), expected)
        first = end


@each_kind("decoder", "encoder", "window")
def test_unused_slots_may_hold_nan(make, kind):
    backend = make("paged", block_size=16, **kind)
    clean, dirty = backend.new_cache(6), poisoned(backend.new_cache(6))
    for query_lens, kv_lens in (([5, 17], [5, 17]), ([1, 1], [6, 18])):
        batch = accel.Batch(query_lens=query_lens, kv_lens=kv_lens, block_tables=[[4], [1, 3]])
        plan, inputs = backend.plan(batch), inputs_for(backend, query_lens, query_lens)[:3]
        assert_identical(plan.run(*inputs, dirty), plan.run(*inputs, clean))


def test_a_step_writes_only_its_own_blocks(make):
    backend = make("paged", block_size=16)
    cache = random_cache(backend, 6)
    before = copy_of(cache)
    batch = accel.Batch(query_lens=[20, 1], kv_lens=[40, 1], block_tables=[[5, 1, 3, 0], [4, 2]])
    backend.plan(batch).run(*inputs_for(backend, [21], [21])[:3], cache)
    for now, then in ((cache.key, before.key), (cache.value, before.value)):
        assert_identical(now[[0, 2, 5]], then[[0, 2, 5]])
        assert_identical(now[1, :4], then[1, :4])


@each_phase
def test_without_k_and_v_nothing_is_written(make, query_lens):
    backend = make("paged")
    batch, cache = cached_batch(backend, query_lens, [100, 33, 3])
    before, q = copy_of(cache), inputs_for(backend, query_lens, [])[0]
    expected = expected_for(backend, batch, q, None, None, cache)
    assert_same(backend.plan(batch).run(q, None, None, cache), expected)
    assert_identical((cache.key, cache.value), (before.key, before.value))


def test_new_keys_may_be_more_or_fewer_than_the_queries(make):
    check_paged(make("paged"), [1, 5, 0, 2], [40, 30, 19, 8], new_kv_lens=[40, 2, 19, 0])


@pytest.mark.parametrize("later", ["none", "empty"])
def test_cross_attention_gets_its_keys_on_the_first_step_only(make, later):
    backend = make("paged", "encoder_decoder")
    kv_lens = [1500, 37]
    tables, num_blocks = shuffled_tables(kv_lens, backend.block_size)
    cache = poisoned(backend.new_cache(num_blocks))
    _, k, v, _ = inputs_for(backend, [], kv_lens)
    nothing = (None, None) if later == "none" else (k[:0], v[:0])
    for query_lens, new_kv_lens, new in (
        ([4], [1500], (k[:1500], v[:1500])),
        ([1, 4], [0, 37], (k[1500:], v[1500:])),
        ([1, 1], [0, 0], nothing),
        ([3, 2], [0, 0], nothing),
    ):
        lens = kv_lens[: len(query_lens)]
        batch = accel.Batch(
            query_lens=query_lens,
            kv_lens=lens,
            new_kv_lens=new_kv_lens,
            block_tables=tables[: len(lens)],
        )
        q = inputs_for(backend, query_lens, [])[0]
        expected = caller(reference_for(backend), query_lens, lens)(
            q, k[: sum(lens)], v[: sum(lens)]
        )
        assert_same(backend.plan(batch).run(q, *new, cache), expected)


@pytest.mark.parametrize("block_size", [1, 5, 32, 256])
@each_phase
def test_block_sizes(make, block_size, query_lens):
    check_paged(make("paged", block_size=block_size), query_lens, [300, 256, 31])


@each_kind("decoder", "window", "sinks")
@pytest.mark.parametrize("query_lens", [[1] * 12, [1, 30, 2, 1] * 3], ids=["decode", "mixed"])
def test_a_shared_prefix(make, kind, query_lens):
    backend = make("paged", **kind)
    kv_lens = [1024 + queries + 5 * i for i, queries in enumerate(query_lens)]
    check_paged(backend, query_lens, kv_lens, shared_blocks=1024 // backend.block_size)


def test_prefixes_that_only_some_sequences_share(make):
    backend = make("paged", block_size=16)
    a, b = list(range(40)), list(range(40, 75))
    tables = [[*a, 75], [*b, 76], [*a[:33], 77], [78], [*b, 79, 80], a, a, a[:20], [81, *a[1:]]]
    kv_lens = [641, 570, 530, 9, 580, 640, 633, 320, 640]
    new_kv_lens = [1] * 5 + [0] * 4
    batch = accel.Batch(
        query_lens=[1] * 9, kv_lens=kv_lens, new_kv_lens=new_kv_lens, block_tables=tables
    )
    inputs = (*inputs_for(backend, [9], [5])[:3], random_cache(backend, 82))
    expected = expected_for(backend, batch, *inputs)
    assert_same(backend.plan(batch).run(*inputs), expected)


def test_new_rows_may_be_views_of_the_cache(make):
    backend = make("paged", block_size=16)
    batch = accel.Batch(query_lens=[9], kv_lens=[9], block_tables=[[1]])
    cache, (q, *_) = random_cache(backend, 2), inputs_for(backend, [9], [])
    k, v = cache.value[1, 3:12], cache.key[1, 3:12]
    expected = expected_for(backend, batch, q, k, v, cache)
    assert_same(backend.plan(batch).run(q, k, v, cache), expected)


def test_all_writes_land_before_any_read(make):
    """The first sequence reads a prefix that the second writes in the same step."""
    backend = make("paged", block_size=16)
    batch = accel.Batch(query_lens=[1, 32], kv_lens=[33, 32], block_tables=[[2, 0, 1], [2, 0]])
    inputs = (*inputs_for(backend, [33], [33])[:3], random_cache(backend, 3))
    expected = expected_for(backend, batch, *inputs)
    assert_same(backend.plan(batch).run(*inputs), expected)


@each_phase
@pytest.mark.parametrize("where", ["host", "device"])
def test_blocks_behind_the_window_may_be_freed(make, query_lens, where):
    backend = make("paged", window=WINDOW, block_size=16)
    kv_lens = [400, WINDOW + 16, 1000]
    whole, cache = cached_batch(backend, query_lens, kv_lens)
    inputs = (*inputs_for(backend, query_lens, query_lens)[:3], cache)
    expected = expected_for(backend, whole, *inputs)
    tables = padded(list(whole.block_tables), -1)
    for row, queries, keys in zip(tables, query_lens, kv_lens, strict=True):
        freed = row[: (keys - queries - WINDOW + 1) // 16]
        cache.key[freed], cache.value[freed] = math.nan, math.nan
        freed.fill_(-1)
    tables = tables if where == "host" else tables.to(backend.device)
    batch = accel.Batch(query_lens=query_lens, kv_lens=kv_lens, block_tables=tables)
    assert_same(backend.plan(batch).run(*inputs), expected)


TABLE_FORMS = {
    "array": lambda tables, device: padded(tables, -1).numpy(),
    "rubbish_padding": lambda tables, device: padded(tables, 2**31 - 1).int(),
    "device_int32": lambda tables, device: padded(tables, -1).int().to(device),
    "device_int64_strided": lambda tables, device: padded(tables, 2**30, 9).to(device)[:, :-5],
}


@each_phase
@pytest.mark.parametrize("form", TABLE_FORMS.values(), ids=TABLE_FORMS)
def test_forms_of_block_table(make, query_lens, form):
    backend, kv_lens = make("paged"), [100, 33, 3]
    ragged, cache = cached_batch(backend, query_lens, kv_lens)
    inputs = (*inputs_for(backend, query_lens, query_lens)[:3], cache)
    expected = expected_for(backend, ragged, *inputs)
    tables = form(list(ragged.block_tables), backend.device)
    plan = backend.plan(accel.Batch(query_lens=query_lens, kv_lens=kv_lens, block_tables=tables))
    tables[:] = 0  # the plan has its own copy
    assert_same(plan.run(*inputs), expected)
    assert_identical(plan.slots, reference_for(backend).plan(ragged).slots)


@each_kind("decoder", "window", "cross")
@each_phase
@pytest.mark.parametrize("where", ["host_tables", "device_tables"])
def test_exact_lengths_on_the_device(make, kind, query_lens, where):
    backend = make("paged", **kind)
    exact_lens, bounds = [97, 600, 16], [100, 1100, 17]
    tables, num_blocks = shuffled_tables(bounds, backend.block_size)
    common = {"query_lens": query_lens, "new_kv_lens": query_lens}
    exact = accel.Batch(kv_lens=exact_lens, block_tables=tables, **common)
    cache = random_cache(backend, num_blocks)
    for row, length in zip(tables, exact_lens, strict=True):
        cache.value[row[math.ceil(length / backend.block_size) :]] = math.nan
    inputs = (*inputs_for(backend, query_lens, query_lens)[:3], cache)
    expected = expected_for(backend, exact, *inputs)
    if where == "device_tables":
        tables = padded(tables, -1).to(backend.device)
    lens = torch.tensor(exact_lens, dtype=torch.int32, device=backend.device)
    plan = backend.plan(
        accel.Batch(kv_lens=bounds, device_kv_lens=lens, block_tables=tables, **common)
    )
    lens.zero_()  # the plan has its own copy
    assert_same(plan.run(*inputs), expected)
    reference = reference_for(backend).plan(exact)
    assert_identical((plan.positions, plan.slots), (reference.positions, reference.slots))


def test_plans_do_not_disturb_each_other(make):
    backend, runs = make("paged"), []
    for query_lens, kv_lens in (([1, 1], [900, 40]), ([1, 1], [7, 1300]), ([30], [60])) * 3:
        batch, cache = cached_batch(backend, query_lens, kv_lens)
        inputs = (*inputs_for(backend, query_lens, query_lens)[:3], cache)
        runs.append((backend.plan(batch), inputs, expected_for(backend, batch, *inputs)))
    for plan, inputs, expected in runs:
        assert_same(plan.run(*inputs), expected)


@each_phase
def test_one_plan_serves_every_layer(make, query_lens):
    backend = make("paged")
    batch, first = cached_batch(backend, query_lens, [100, 33, 3])
    plan = backend.plan(batch)
    for cache in (first, random_cache(backend, first.num_blocks + 5), first):
        inputs = (*inputs_for(backend, query_lens, query_lens)[:3], cache)
        expected = expected_for(backend, batch, *inputs)
        assert_same(plan.run(*inputs), expected)

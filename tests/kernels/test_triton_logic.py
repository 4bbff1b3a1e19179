"""TRITON_ATTN's kernels under Triton's interpreter, which needs no GPU."""

import functools
import math
from importlib.util import find_spec

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import accel
from accel.machine import DeviceCapability, Machine, Package
from accel_cuda.backends.triton import TritonBackend
from tests.backends import test_laws as laws
from tests.backends.drawn import check_drawn_call, seeded, specs_with_features
from tests.backends.test_device_plans import Engine
from tests.kernels.interpreter import LAUNCHED, interpreted, stop_child  # noqa: F401
from tests.support import (
    assert_same,
    check_dense,
    check_packed,
    check_paged,
    make_spec,
    random_cache,
    random_inputs,
    reference_for,
    shuffled_tables,
)

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="needs triton")

H100 = Machine(
    platform="cuda",
    device_name="H100",
    capability=DeviceCapability(9, 0),
    packages=(Package("triton"),),
)


def make(layout, attn_type="decoder", **fields):
    """In float16, as the interpreter has no bfloat16."""
    usual = {"dtype": torch.float16, "head_size": 16, "return_lse": True}
    return TritonBackend(make_spec(layout, attn_type, **usual | fields), torch.device("cpu"), H100)


KINDS = {
    "decoder": {},
    "cross": {"attn_type": "encoder_decoder", "num_heads": 2, "return_lse": False},
    "window": {"window": 150, "has_sinks": True, "num_kv_heads": 1},
    "two_sided_window": {"attn_type": "encoder", "window": 90, "num_kv_heads": 1},
    "softcap": {"softcap": 1.5, "scale": -0.4, "has_sinks": True, "num_kv_heads": 1},
    "float32": {"dtype": torch.float32, "num_kv_heads": 1, "num_heads": 2, "softcap": 1e4},
    "odd_sizes": {"head_size": 17, "value_head_size": 40, "num_heads": 3, "num_kv_heads": 1},
    "zero_scale": {"scale": 0.0, "num_heads": 2, "num_kv_heads": 1},
}
each_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


@each_kind
@interpreted
def test_dense(kind):
    backend = make("dense", **kind)
    for lengths in ((2, 1, 70), (1, 3, 600), (1, 70, 260), (2, 20, 7)):
        check_dense(backend, *lengths)


@pytest.mark.parametrize("name", ["cross", "window", "odd_sizes"])  # the kernel is the paged one
@interpreted
def test_packed(name):
    backend = make("packed", **KINDS[name])
    check_packed(backend, [1, 1, 0, 2], [600, 0, 9, 65])
    check_packed(backend, [70, 1, 20], [260, 130, 7])


@each_kind
@interpreted
def test_paged(kind):
    backend = make("paged", **kind)
    check_paged(backend, [1, 1, 0, 2], [600, 0, 9, 65])
    check_paged(backend, [40, 1, 5], [260, 130, 2])


@interpreted
def test_any_call_on_any_spec_equals_the_reference():
    @seeded(25)
    @given(fields=specs_with_features(), data=st.data())
    def check(fields, data):
        check_drawn_call(make(**fields), data.draw, longest=200)

    check()


@interpreted
def test_the_laws():
    small = functools.partial(make, return_lse=False, num_heads=2, num_kv_heads=1)

    @seeded(5)
    @given(lengths=laws.lengths, number=st.integers(1, 30))
    def check(lengths, number):  # the number is a window, or a count of queries
        for law in (
            laws.test_chunked_prefill_equals_whole_prefill,
            laws.test_neither_the_batch_nor_the_place_of_its_blocks_changes_a_request,
            laws.test_merged_parts_equal_the_whole,
        ):
            law.hypothesis.inner_test(small, lengths, number)

    check()


@pytest.mark.parametrize(("window", "size"), [(None, 16), (200, 256)])  # 256 takes descriptors
@interpreted
def test_long_tiles(window, size):
    fields = {"num_heads": 4, "num_kv_heads": 1, "window": window, "head_size": size}
    check_dense(make("dense", **fields), 1, 140, 300)
    check_packed(make("packed", **fields), [140], [300])


@interpreted
def test_long_decodes_are_split_and_give_the_same_bits_again():
    fields = {"num_heads": 1, "num_kv_heads": 1, "has_sinks": True}
    backend = make("dense", **fields)
    check_dense(backend, 1, 1, 2400)  # more pieces than the merge reads at once
    check_packed(make("packed", **fields), [1], [2400])
    assert LAUNCHED == ["attend_dense", "combine_dense", "attend_varlen", "combine_varlen"]
    q, k, v, _ = random_inputs(backend, (1, 1), (1, 600))
    assert all(map(torch.equal, backend.run(q, k, v), backend.run(q, k, v)))


@pytest.mark.parametrize(
    "fields",
    [
        {"head_size": 512, "num_heads": 40, "num_kv_heads": 1},  # a group taller than a tile
        {"head_size": 192, "value_head_size": 128, "num_heads": 5, "num_kv_heads": 5},
        {"head_size": 1},
    ],
)
@interpreted
def test_head_sizes_and_groups(fields):
    check_dense(make("dense", **fields), 2, 3, 40)
    check_paged(make("paged", **fields), [1, 3], [40, 9])


@pytest.mark.parametrize("block_size", [1, 7, 256])
@interpreted
def test_block_sizes(block_size):
    check_paged(make("paged", block_size=block_size), [1, 12], [300, 80])


@pytest.mark.parametrize("softcap", [1e-60, 1e60])
@interpreted
def test_a_softcap_past_the_range_of_float32(softcap):
    check_dense(make("dense", softcap=softcap), 1, 2, 20)


@interpreted
def test_a_shared_prefix():
    backend = make("paged", num_heads=2, num_kv_heads=1, has_sinks=True)
    check_paged(backend, [1, 2, 1, 1, 1, 1, 1], [1300 + i for i in range(7)], shared_blocks=80)
    assert "combine_varlen" in LAUNCHED


@pytest.mark.parametrize("axes", ["k", "b11k", "qk", "1hqk", "bh1k", "b1q1"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.float16])
@interpreted
def test_masks_broadcast(axes, dtype):
    backend = make("dense", has_mask=True, num_heads=3, num_kv_heads=1)
    for queries in (1, 25):
        sizes = {"b": 2, "h": 3, "q": queries, "k": 100, "1": 1}
        bias = torch.randn([sizes[axis] for axis in reversed(axes)])
        bias = bias.permute(*reversed(range(len(axes))))
        mask = bias > 0 if dtype is torch.bool else bias.masked_fill(bias < -1, -math.inf).to(dtype)
        check_dense(backend, 2, queries, 100, mask)


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize("per_query", [False, True])
@interpreted
def test_tiles_that_a_boolean_mask_hides_are_never_read(queries, per_query):
    backend = make("dense", has_mask=True, num_heads=1, num_kv_heads=1)
    j = torch.arange(1100)
    allowed = torch.stack([j < 150, j >= 1000, (j < 64) | (j >= 1050), j < 0])
    mask = allowed[:, None, None].repeat(1, 1, queries if per_query else 1, 1)
    q, k, v, _ = random_inputs(backend, (4, queries), (4, 1100))
    expected = reference_for(backend).run(q, k, v, mask)
    v[:, 256:896] = math.nan
    assert_same(backend.run(q, k, v, mask), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@interpreted
def test_a_row_of_the_lowest_float_attends_evenly_across_pieces(dtype):
    backend = make("dense", has_mask=True, return_lse=False)
    check_dense(backend, 1, 1, 600, torch.full((600,), torch.finfo(dtype).min, dtype=dtype))
    assert "combine_dense" in LAUNCHED


@interpreted
def test_sinks_in_any_form_or_left_out():
    backend = make("dense", has_sinks=True)
    q, k, v, sinks = random_inputs(backend, (1, 3), (1, 2))
    for form in (None, sinks.half(), sinks.bfloat16(), sinks.double(), sinks[:1].expand(4)):
        expected = reference_for(backend).run(q, k, v, sinks=form)
        assert_same(backend.run(q, k, v, sinks=form), expected)


VIEWS = {
    "heads_first": lambda x: x.transpose(-3, -2).contiguous().transpose(-3, -2),
    "every_second_element": lambda x: torch.stack([x, x * math.nan], -1)[..., 0],
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "odd_rows": lambda x: torch.cat([x, x[..., :1] * math.nan], -1)[..., :-1],
}


@pytest.mark.parametrize("name", VIEWS)
@interpreted
def test_strides_do_not_matter(name):
    view, dense, paged = VIEWS[name], make("dense"), make("paged")
    inputs = random_inputs(dense, (2, 3), (2, 20))[:3]
    assert_same(dense.run(*map(view, inputs)), reference_for(dense).run(*inputs))

    batch = accel.Batch(query_lens=[3], kv_lens=[20], block_tables=[[2, 0]])
    inputs, cache = random_inputs(paged, (3,), (3,))[:3], random_cache(paged, 3)
    own = accel.KVCache(cache.key.clone(), view(cache.value))
    expected = reference_for(paged).plan(batch).run(*inputs, cache)
    assert_same(paged.plan(batch).run(*map(view, inputs), own), expected)
    assert torch.equal(own.key, cache.key) and torch.equal(own.value, cache.value)


def poisoned_cache(backend, tables, firsts, ends):
    """NaN but for each sequence's keys from its first to its end."""
    cache = backend.new_cache(100)
    for store in (cache.key, cache.value):
        store.fill_(math.nan)
        for table, first, end in zip(tables, firsts, ends, strict=True):
            j = torch.arange(first, end)
            blocks = torch.tensor(table, dtype=torch.int64)[j // backend.block_size]
            store[blocks, j % backend.block_size] = torch.randn(len(j), *store.shape[2:]).half()
    return cache


@pytest.mark.parametrize("window", [None, 40])
@pytest.mark.parametrize("on_device", [False, True])
@interpreted
def test_updates_padding_and_unused_slots(window, on_device):
    backend = make("paged", window=window, num_heads=2, num_kv_heads=1)
    capacity = accel.Capacity(sequences=3, tokens=12, max_query_len=8, max_kv_len=900)
    plan = backend.plan(accel.Batch(query_lens=[]), capacity)
    for query_lens, kv_lens in (([1, 1], [1, 17]), ([8, 0, 1], [130, 5, 700]), ([2], [33])):
        bounds = [length + 150 * on_device for length in kv_lens]
        tables, _ = shuffled_tables(bounds, backend.block_size)
        cached = [keys - queries for queries, keys in zip(query_lens, kv_lens, strict=True)]
        firsts = [max(count - window + 1, 0) if window else 0 for count in cached]
        cache = poisoned_cache(backend, tables, firsts, cached)
        twin = accel.KVCache(cache.key.clone(), cache.value.clone())
        rows = sum(query_lens)
        inputs = random_inputs(backend, (12,), (12,))[:3]
        exact = accel.Batch(query_lens=query_lens, kv_lens=kv_lens, block_tables=tables)
        expected = reference_for(backend).plan(exact).run(*(x[:rows] for x in inputs), twin)
        for x in inputs:
            x[rows:] = math.nan

        lens = torch.tensor(kv_lens) if on_device else None
        plan.update(
            accel.Batch(
                query_lens=query_lens, kv_lens=bounds, block_tables=tables, device_kv_lens=lens
            )
        )
        out, lse = plan.run(*inputs, cache)
        assert_same((out[:rows], lse[:rows]), expected)
        assert not out[rows:].any() and (lse[rows:] == -math.inf).all()
        torch.testing.assert_close(cache.value, twin.value, atol=0, rtol=0, equal_nan=True)


@interpreted
def test_block_ids_from_the_device_cannot_leave_the_cache():
    from accel.attn.tables import BlockTables

    backend = make("paged")
    ids = torch.tensor([[1, 0], [-7, 2], [2**30, 2**26]])
    tables = BlockTables(ids, np.arange(3) * 2, np.full(3, 2))  # as a GPU tensor would give
    batch = accel.Batch(query_lens=[1] * 3, kv_lens=[20] * 3, block_tables=tables)
    first = accel.Batch(query_lens=[1], kv_lens=[20], block_tables=[[1, 0]])
    inputs, cache = random_inputs(backend, (3,), (3,))[:3], random_cache(backend, 2)
    twin = accel.KVCache(cache.key.clone(), cache.value.clone())
    expected = reference_for(backend).plan(first).run(*(x[:1] for x in inputs), twin)
    out, lse = backend.plan(batch).run(*inputs, cache)
    assert_same((out[:1], lse[:1]), expected)
    assert out.isfinite().all() and torch.equal(cache.key, twin.key)


@interpreted
def test_offsets_pass_2_to_the_31():
    backend = make("paged")
    store = torch.empty(2**31 + 1024, dtype=torch.float16)  # all but untouched, so never resident
    key, value = (store.as_strided((3, 16, 2, 16), (2**30, 32, 16, 1), at) for at in (0, 512))
    batch = accel.Batch(query_lens=[5], kv_lens=[5], block_tables=[[2]])
    inputs = random_inputs(backend, (5,), (5,))[:3]
    expected = reference_for(backend).plan(batch).run(*inputs, backend.new_cache(3))
    assert_same(backend.plan(batch).run(*inputs, accel.KVCache(key, value)), expected)
    assert torch.equal(key[2, :5], inputs[1])


@pytest.mark.parametrize("name", ["decoder", "window"])
@interpreted
def test_a_plan_on_the_device(name):
    room = accel.Capacity(sequences=5, tokens=60, max_query_len=40, max_kv_len=1300)
    engine = Engine(make("paged", **KINDS[name] | {"num_heads": 2, "num_kv_heads": 1}), room)
    for step in (
        ([40, 0, 1], [90, 5, 1300]),
        ([1, 2, 1, 1], [1290, 1300, 1284, 1281], 80),
        ([], []),
    ):
        batch = engine.fill(*step)
        engine.plan.refresh()
        engine.check(batch, 45)
    assert "schedule" in LAUNCHED


@interpreted
def test_a_step_with_more_rows_than_q_touches_no_memory_outside():
    room = accel.Capacity(sequences=2, tokens=60, max_query_len=40, max_kv_len=1300)
    engine = Engine(make("paged", num_heads=2, num_kv_heads=1), room)
    batch = engine.fill([40, 1], [90, 1300], first_row=2)
    q = random_inputs(engine.backend, (43,), (0,))[0]
    out, _ = engine.plan.run(q[:9].clone(), None, None, engine.cache)
    assert not out[:2].any()
    assert_same(out[2:], engine.expected(batch, q[2:])[0][:7])

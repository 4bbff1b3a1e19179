"""Where tensors lie in memory never changes a result."""

import math

import pytest
import torch

import accel
from tests.backends.helpers import (
    SINKS,
    assert_identical,
    cached_batch,
    caller,
    each_layout,
    expected_for,
    inputs_for,
)
from tests.support import assert_same, random_inputs, reference_for

each_phase = pytest.mark.parametrize("queries", [1, 35], ids=["decode", "prefill"])


def view_of(x, shape, cut):
    """`x`'s values in a view of a larger tensor that is otherwise NaN."""
    return cut(x.new_full(shape, math.nan)).copy_(x)


def heads_first(x):
    return x.transpose(-3, -2).contiguous().transpose(-3, -2)


def among_other_heads(x):
    *rows, heads, size = x.shape
    return view_of(x, (*rows, heads + 3, size), lambda whole: whole[..., 1:-2, :])


def every_second_element(x):
    return view_of(x, (*x.shape, 2), lambda whole: whole[..., 0])


def misaligned(x):
    return view_of(x, (x.numel() + 1,), lambda whole: whole[1:].view(x.shape))


def odd_rows(x):
    return view_of(x, (*x.shape[:-1], x.shape[-1] + 1), lambda whole: whole[..., :-1])


VIEWS = (heads_first, among_other_heads, every_second_element, misaligned, odd_rows)
each_view = pytest.mark.parametrize("view", VIEWS)


@each_layout
@each_phase
@each_view
def test_strided_inputs(make, layout, queries, view):
    backend, lengths = make(layout), ([queries] * 2, [80] * 2)
    q, k, v, _ = inputs_for(backend, *lengths)
    expected = caller(reference_for(backend), *lengths)(q, k, v)
    run = caller(backend, *lengths)
    # One call in turn, so that nothing may be remembered of the last one's strides.
    for inputs in ((q, k, v), (view(q), view(k), view(v)), (q, k, view(v)), (view(q), k, v)):
        assert_same(run(*inputs), expected)


@each_phase
def test_dense_inputs_in_torchs_order_or_expanded(make, queries):
    backend = make("dense")
    q, k, v, _ = random_inputs(backend, (3, queries), (3, 80))
    for inputs in (
        [heads_first(x) for x in (q, k, v)],
        [q, k[:1].expand_as(k), v[:1].expand_as(v)],
        [q[:, :1].expand_as(q), k[:, :, :1].expand_as(k), v[:, :1].expand_as(v)],
        [q, k[:, :50], v[:, :50]],
    ):
        assert_same(backend.run(*inputs), reference_for(backend).run(*inputs))


@each_layout
@pytest.mark.parametrize("form", ["strided", "spec_dtype"])
def test_sinks_in_other_forms(make, layout, form):
    backend = make(layout, **SINKS)
    q, k, v, sinks = inputs_for(backend, [3], [20])
    sinks = every_second_element(sinks) if form == "strided" else sinks.to(q.dtype)
    expected = caller(reference_for(backend), [3], [20])(q, k, v, sinks=sinks)
    assert_same(caller(backend, [3], [20])(q, k, v, sinks=sinks), expected)


@each_layout
@each_phase
def test_out_receives_the_result(make, layout, queries):
    backend, lengths = make(layout), ([queries] * 2, [80] * 2)
    q, k, v, _ = inputs_for(backend, *lengths)
    expected = caller(reference_for(backend), *lengths)(q, k, v)
    run = caller(backend, *lengths)
    for view in (torch.clone, *VIEWS):
        out = view(torch.full_like(q, math.nan))
        assert run(q, k, v, out=out).data_ptr() == out.data_ptr()
        assert_same(out, expected)
    run(q, k, v, out=q)
    assert_same(q, expected)


@each_layout
@each_phase
def test_inputs_and_earlier_results_are_left_alone(make, layout, queries):
    backend = make(layout, **SINKS)
    q, k, v, sinks = inputs_for(backend, [queries], [600])
    run = caller(backend, [queries], [600])
    inputs = [x.clone() for x in (q, k, v, sinks)]
    result = run(q, k, v, sinks=sinks)
    kept = [x.clone() for x in result]
    run(-q, k, -v, sinks=sinks)
    assert all(x.is_contiguous() for x in result)
    assert_identical([q, k, v, sinks, *result], inputs + kept)


def interleaved(key, value):
    return torch.stack([key, value], 1).unbind(1)


CACHES = {view.__name__: lambda key, value, view=view: (view(key), view(value)) for view in VIEWS}
CACHES |= {"interleaved": interleaved, "unlike": lambda key, value: (key, heads_first(value))}


@each_phase
@pytest.mark.parametrize("arrange", CACHES.values(), ids=CACHES)
def test_a_runtime_may_bring_its_own_cache(make, queries, arrange):
    backend = make("paged")
    batch, cache = cached_batch(backend, [queries, 1], [100, 33])
    own = accel.KVCache(*arrange(cache.key.clone(), cache.value.clone()))
    q, k, v, _ = inputs_for(backend, [queries, 1], [queries, 1])
    expected = expected_for(backend, batch, q, k, v, cache)
    plan = backend.plan(batch)
    for each in (cache, own, cache):
        assert_same(plan.run(q, k, v, each), expected)
    place = plan.slots // backend.block_size, plan.slots % backend.block_size
    assert_identical((own.key[place], own.value[place]), (k, v))


@pytest.mark.gpu
@each_phase
def test_cache_offsets_past_2_to_the_31(make, queries):
    backend = make("paged", num_kv_heads=8, block_size=16)
    store = torch.empty(65_600, 2, 16, 8, 128, dtype=backend.spec.dtype, device=backend.device)
    cache = accel.KVCache(*store.unbind(1))
    q, k, v, _ = inputs_for(backend, [queries], [16])
    expected = caller(reference_for(backend), [queries], [16])(q, k, v)
    outs = []
    for block in (1, 65_599):
        store.zero_()
        batch = accel.Batch(
            query_lens=[queries], kv_lens=[16], new_kv_lens=[16], block_tables=[[block]]
        )
        outs.append(backend.plan(batch).run(q, k, v, cache))
        assert_identical(store[block], torch.stack([k, v]))
    assert_same(outs[0], expected)
    assert_identical(*outs)

"""Each layout and kind of layer against REFERENCE."""

import pytest
import torch

import accel
from tests.backends.helpers import (
    LAYOUTS,
    SINKS,
    assert_identical,
    caller,
    each_kind,
    each_layout,
    inputs_for,
)
from tests.support import (
    assert_same,
    check_dense,
    check_packed,
    check_paged,
    random_inputs,
    reference_for,
)

RAGGED = {
    "decode": ([1] * 6, [1, 16, 17, 130, 64, 700]),
    "prefill": ([5, 129, 64, 1, 200], [5, 129, 64, 1, 200]),
    "mixed": ([1, 150, 0, 4, 1, 9, 2, 0], [333, 290, 20, 100, 0, 3, 65, 0]),
}
each_batch = pytest.mark.parametrize("lengths", RAGGED.values(), ids=RAGGED)


@each_kind()
@pytest.mark.parametrize(
    "sizes", [(3, 1, 300), (2, 129, 129), (1, 70, 333), (2, 150, 20), (1, 1, 1)], ids=str
)
def test_dense(make, kind, sizes):
    check_dense(make("dense", **kind), *sizes)


@each_kind()
@each_batch
def test_packed(make, kind, lengths):
    check_packed(make("packed", **kind), *lengths)


@each_kind()
@each_batch
def test_paged(make, kind, lengths):
    check_paged(make("paged", **kind), *lengths)


@each_kind("decoder", "sinks", "window")
@pytest.mark.parametrize("query_lens", [[1, 1, 1], [4, 4, 4], [1, 40, 1]], ids=str)
def test_long_and_skewed_sequences(make, kind, query_lens):
    check_paged(make("paged", **kind), query_lens, [4500, 50, 1025])


@pytest.mark.parametrize("most_queries", [1, 5])
def test_many_short_sequences(make, most_queries):
    query_lens = torch.randint(1, most_queries + 1, (150,))
    lengths = query_lens.tolist(), (query_lens + torch.randint(30, (150,))).tolist()
    check_paged(make("paged"), *lengths)
    check_packed(make("packed"), *lengths)


FORMS = {
    "28_over_4_heads": {"num_heads": 28, "num_kv_heads": 4},
    "head_72": {"attn_type": "encoder", "head_size": 72, "dtype": torch.bfloat16},
    "head_256": {"head_size": 256, "dtype": torch.bfloat16},
    "head_512": {"head_size": 512, "dtype": torch.bfloat16},
    "head_192_value_128": {"head_size": 192, "value_head_size": 128},
    "fp32_head_35_value_50": {"dtype": torch.float32, "head_size": 35, "value_head_size": 50},
    "negative_scale": {"scale": -0.1},
}


@each_layout
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_unusual_forms(make, layout, form):
    backend = make(layout, **form)
    for query_lens in ([1, 1], [37, 37]):
        inputs = inputs_for(backend, query_lens, [90, 90])[:3]
        actual, expected = (
            caller(each, query_lens, [90, 90])(*inputs)
            for each in (backend, reference_for(backend))
        )
        assert_same(actual, expected)


@each_layout
@pytest.mark.parametrize("queries", [1, 33])
def test_large_scores_do_not_overflow(make, layout, queries):
    backend = make(layout, **SINKS)
    q, k, v, sinks = inputs_for(backend, [queries], [300])
    # Scores near 180 or -180, whose exponentials fit no float32, and a sink that dwarfs both.
    q[..., 0], k[:, 0, 0], k[:, 1, 0], sinks[1] = 64, 32, -32, 300
    sinks[5] = -300
    actual, expected = (
        caller(each, [queries], [300])(q, k, v, sinks=sinks)
        for each in (backend, reference_for(backend))
    )
    assert_same(actual, expected)


def test_packed_self_attention_needs_only_query_lens(make):
    backend = make("packed")
    inputs = inputs_for(backend, [7, 20], [7, 20])[:3]
    expected = caller(reference_for(backend), [7, 20], [7, 20])(*inputs)
    assert_same(backend.plan(accel.Batch(query_lens=[7, 20])).run(*inputs), expected)


@pytest.mark.parametrize("layout", LAYOUTS[1:])
@pytest.mark.parametrize("lengths", [([], []), ([0, 0], [0, 0]), ([0], [20])], ids=str)
def test_a_batch_without_queries(make, layout, lengths):
    backend = make(layout, **SINKS)
    q, k, v, sinks = inputs_for(backend, *lengths)
    out, lse = caller(backend, *lengths)(q, k, v, sinks=sinks)
    assert (out.shape, out.dtype, lse.shape) == (q.shape, q.dtype, q.shape[:-1])


@pytest.mark.parametrize("sizes", [(0, 3, 4), (2, 0, 4), (2, 3, 0)], ids=str)
def test_an_empty_dense_axis(make, sizes):
    backend = make("dense")
    q, k, v, _ = random_inputs(backend, sizes[:2], sizes[::2])
    assert_identical(backend.run(q, k, v), torch.zeros_like(q))


@each_layout
def test_parts_merge_into_the_whole(make, layout):
    backend = make(layout, **SINKS)
    q, k, v, sinks = inputs_for(backend, [1], [200])
    parts = (
        caller(backend, [1], [130])(q, k[:130], v[:130], sinks=sinks),
        caller(backend, [1], [70])(q, k[130:], v[130:]),
    )
    whole = caller(reference_for(backend), [1], [200])(q, k, v, sinks=sinks)
    assert_same(accel.merge_attention(*zip(*parts, strict=True)), whole)


@each_layout
@pytest.mark.parametrize("lengths", [([1] * 3, [2100] * 3), ([100] * 2, [260] * 2)], ids=str)
def test_every_run_gives_the_same_bits(make, layout, lengths):
    backend = make(layout)
    inputs = inputs_for(backend, *lengths)[:3]
    run = caller(backend, *lengths)
    first = run(*inputs)
    for again in (run, run, caller(backend, *lengths)):
        assert_identical(again(*inputs), first)


@each_layout
def test_a_warm_backend_is_right(make, layout):
    backend = make(layout)
    backend.warm_up()
    inputs = inputs_for(backend, [3], [50])[:3]
    expected = caller(reference_for(backend), [3], [50])(*inputs)
    assert_same(caller(backend, [3], [50])(*inputs), expected)

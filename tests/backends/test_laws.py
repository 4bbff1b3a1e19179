"""What must hold for any batch, whatever the right values are."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import accel
from tests.backends.drawn import check_drawn_call, seeded, specs, specs_with_features
from tests.backends.helpers import each_kind, each_layout
from tests.support import assert_same, random_cache, random_inputs, shuffled_tables

quickly = seeded(15)
lengths = st.lists(st.integers(1, 150), min_size=1, max_size=4)


def run(backend, query_lens, kv_lens, tables, *tensors):
    batch = accel.Batch(query_lens=query_lens, kv_lens=kv_lens, block_tables=tables)
    return backend.plan(batch).run(*tensors)


@seeded(120)
@given(fields=specs(), data=st.data())
def test_any_call_on_any_spec_equals_the_reference(make, fields, data):
    backend = make(**fields)
    if backend.device.type == "cuda":
        pytest.skip("each spec would be a compile; the next test draws calls for a GPU")
    check_drawn_call(backend, data.draw, longest=300)


@seeded(80)
@given(fields=specs_with_features(), data=st.data())
def test_any_features_together_equal_the_reference(make, fields, data):
    if make("dense").device.type == "cuda":
        pytest.skip("each spec would be a compile; test_features.py has fixed ones for a GPU")
    check_drawn_call(make(**fields), data.draw, longest=300)


@pytest.mark.gpu
@each_layout
@each_kind()
@seeded(50)
@given(data=st.data())
def test_any_call_equals_the_reference(make, layout, kind, data):
    check_drawn_call(make(layout, **kind), data.draw, longest=2000)


@quickly
@given(chunks=lengths, window=st.sampled_from([None, 20]))
def test_chunked_prefill_equals_whole_prefill(make, chunks, window):
    backend, total = make("paged", window=window), sum(chunks)
    tables, blocks = shuffled_tables([total], backend.block_size)
    inputs = random_inputs(backend, (total,), (total,))[:3]
    whole = run(backend, [total], [total], tables, *inputs, backend.new_cache(blocks))
    cache, parts = backend.new_cache(blocks), []
    for i, rows in enumerate(zip(*(x.split(chunks) for x in inputs), strict=True)):
        parts.append(run(backend, [chunks[i]], [sum(chunks[: i + 1])], tables, *rows, cache))
    assert_same(torch.cat(parts), whole)


@quickly
@given(kv_lens=lengths, queries=st.integers(1, 3))
def test_neither_the_batch_nor_the_place_of_its_blocks_changes_a_request(make, kv_lens, queries):
    backend, query_lens = make("paged"), [queries] * len(kv_lens)
    tables, blocks = shuffled_tables(kv_lens, backend.block_size)
    cache, q = random_cache(backend, blocks), random_inputs(backend, (sum(query_lens),), (0,))[0]
    together = run(backend, query_lens, kv_lens, tables, q, None, None, cache)
    own = accel.KVCache(cache.key[tables[-1]], cache.value[tables[-1]])
    in_order = [range(own.num_blocks)]
    alone = run(backend, [queries], kv_lens[-1:], in_order, q[-queries:], None, None, own)
    assert_same(alone, together[-queries:])


@quickly
@given(parts=lengths, queries=st.integers(1, 40))
def test_merged_parts_equal_the_whole(make, parts, queries):
    backend = make("dense", "encoder", return_lse=True)
    q, k, v, _ = random_inputs(backend, (2, queries), (2, sum(parts)))
    results = [
        backend.run(q, *pair) for pair in zip(k.split(parts, 1), v.split(parts, 1), strict=True)
    ]
    assert_same(accel.merge_attention(*zip(*results, strict=True)), backend.run(q, k, v))

"""Caches, masks and biases against REFERENCE, against each other, and on bad input."""

import copy
import dataclasses

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import accel
from accel.testing.samples import random_spans
from tests.backends.drawn import check_drawn_call, seeded
from tests.backends.helpers import SINKS, assert_padding, cached_batch, first_rows
from tests.backends.test_device_plans import MIXED, Engine
from tests.support import (
    assert_same,
    check_paged,
    keywords_for,
    random_inputs,
    reference_for,
    stores_of,
)

FP8 = torch.float8_e4m3fn
MLA = {"latent": True, "num_kv_heads": 1, "head_size": 576, "value_head_size": 512, "scale": 0.04}
PAGED = {
    "fp8": {"kv_dtype": FP8},
    "int8": {"kv_dtype": torch.int8},
    "latent": MLA,
    "top_k": {"has_key_indices": True},
    "latent_top_k_fp8": {**MLA, "has_key_indices": True, "kv_dtype": FP8, **SINKS},
    "tree": {"has_mask": True},
    "spans": {"has_spans": True, "window": 20},
    "gemma_4": {"has_spans": True, "window": 20, "window_in_spans": True},
    "chunk": {"chunk": 48},
    "alibi": {"has_alibi": True},
    "together": {
        "has_mask": True,
        "has_spans": True,
        "has_alibi": True,
        "chunk": 100,
        "window": 70,
        "kv_dtype": FP8,
        **SINKS,
    },
}
OTHERS = {
    "packed_tree": ("packed", {"has_mask": True}),
    "packed_spans": ("packed", {"has_spans": True, "chunk": 48}),
    "dense_top_k": ("dense", {"has_key_indices": True}),
    "dense_alibi": ("dense", {"has_alibi": True}),
    "dense_chunk": ("dense", {"chunk": 48}),
    "blocks_of_64": ("dense", {"sparse_block": 64}),
    "blocks_of_128": ("dense", {"sparse_block": 128, "attn_type": "encoder"}),
}
FORMS = {name: ("paged", fields) for name, fields in PAGED.items()} | OTHERS
each_paged_form = pytest.mark.parametrize("fields", PAGED.values(), ids=PAGED)


@pytest.mark.gpu
@pytest.mark.parametrize(("layout", "fields"), FORMS.values(), ids=FORMS)
@seeded(20)
@given(data=st.data())
def test_any_call_equals_the_reference(make, layout, fields, data):
    check_drawn_call(make(layout, **fields), data.draw, longest=1000)


@each_paged_form
def test_a_mixed_step_in_half_precision(make, fields):
    check_paged(make("paged", dtype=torch.bfloat16, **fields), [1, 40, 0, 3], [600, 90, 5, 2])


@each_paged_form
def test_an_updated_plan_takes_new_spans_masks_and_indices(make, fields):
    backend = make("paged", **fields)
    room = accel.Capacity(sequences=3, tokens=12, max_query_len=8, max_kv_len=200)
    plan = backend.plan(accel.Batch(query_lens=[], kv_lens=[], block_tables=[]), room)
    for query_lens, kv_lens in (([8, 1, 2], [150, 60, 2]), ([2, 5], [9, 70])):
        spans, rows = random_spans(backend.spec, kv_lens), sum(query_lens)
        batch, cache = cached_batch(backend, query_lens, kv_lens, spans=spans)
        plan.update(batch)
        *inputs, sinks = random_inputs(backend, (rows,), (rows,))
        given = keywords_for(backend, query_lens, kv_lens, sinks)
        expected = reference_for(backend).plan(batch).run(*inputs, copy.deepcopy(cache), **given)
        assert_same(plan.run(*inputs, cache, **given), expected)


@each_paged_form
def test_a_plan_on_the_device(make, fields):
    backend, query_lens, kv_lens = make("paged", **fields), [1, 0, 30, 2], [300, 7, 64, 2]
    engine, owned = Engine(backend, MIXED), sum(query_lens)
    batch = engine.fill(query_lens, kv_lens)
    batch = dataclasses.replace(batch, spans=random_spans(backend.spec, kv_lens))
    engine.plan.refresh(batch if backend.spec.has_spans else None)
    q, _, _, sinks = random_inputs(backend, (owned + MIXED.max_query_len,), (0,))
    given = keywords_for(backend, [*query_lens, MIXED.max_query_len], [*kv_lens, 9], sinks)
    result = engine.plan.run(q, None, None, engine.cache, **given)
    own = {name: x[:owned] if name in ("mask", "key_indices") else x for name, x in given.items()}
    expected = reference_for(backend).plan(batch).run(q[:owned], None, None, engine.cache, **own)
    assert_same(first_rows(result, owned), expected)
    assert_padding(result[0] if isinstance(result, tuple) else result, owned)


def test_a_path_through_a_tree_equals_that_path_alone(make):
    tree, plain = make("packed", has_mask=True), make("packed")
    q, k, v, _ = random_inputs(tree, (4,), (34,))
    mask = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 0, 1, 1]], device=q.device)
    out = tree.plan(accel.Batch(query_lens=[4], kv_lens=[34])).run(q, k, v, mask=mask.bool())
    path, keys = [0, 2, 3], [*range(30), 30, 32, 33]
    alone = plain.plan(accel.Batch(query_lens=[3], kv_lens=[33])).run(q[path], k[keys], v[keys])
    assert_same(out[path], alone)


def test_chunks_are_separate_sequences(make):
    chunked, plain = make("packed", chunk=48), make("packed")
    inputs = random_inputs(plain, (110,), (110,))[:3]
    apart = plain.plan(accel.Batch(query_lens=[48, 48, 14])).run(*inputs)
    assert_same(chunked.plan(accel.Batch(query_lens=[110])).run(*inputs), apart)


def test_picking_every_key_in_any_order_changes_nothing(make):
    backend = make("paged", has_key_indices=True)
    batch, cache = cached_batch(backend, [3], [90])
    plan, inputs = backend.plan(batch), random_inputs(backend, (3,), (3,))[:3]
    picks = torch.rand(3, 128, device=backend.device).argsort().int()
    assert_same(plan.run(*inputs, cache, key_indices=picks), plan.run(*inputs, cache))


def ones(*shape, dtype=torch.bool):
    return torch.ones(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("form", "name", "value", "cause"),
    [
        ("tree", "mask", ones(5, 3), "mask has 3 columns"),
        ("tree", "mask", ones(4, 4), r"mask is shaped \[4, 4\]"),
        ("tree", "mask", ones(1, 5, 4), "mask is shaped"),
        ("tree", "mask", ones(5, 4, dtype=torch.float32), "mask is torch.float32"),
        ("chunk", "mask", ones(5, 4), "has_mask=True"),
        ("top_k", "key_indices", ones(5, 2, dtype=torch.int64), "key_indices is torch.int64"),
        ("top_k", "key_indices", ones(5, 1, 2, dtype=torch.int32), "key_indices is shaped"),
        ("top_k", "key_indices", ones(4, 2, dtype=torch.int32), "key_indices is shaped"),
        ("top_k", "key_indices", [[0]] * 5, "key_indices must be a tensor"),
        ("chunk", "key_indices", ones(5, 2, dtype=torch.int32), "has_key_indices=True"),
        ("alibi", "alibi_slopes", ones(2, dtype=torch.float32), "alibi_slopes is shaped"),
        ("alibi", "alibi_slopes", ones(8, dtype=torch.float16), "alibi_slopes is torch.float16"),
        ("chunk", "alibi_slopes", ones(8, dtype=torch.float32), "has_alibi=True"),
        ("latent", "v", ones(5, 1, 512, dtype=torch.float32), "v was given"),
        ("fp8", "v", None, "give both k and v"),
        ("fp8", "k", ones(5, 2, 128, dtype=FP8), "k is torch.float8"),
    ],
)
def test_a_bad_argument_is_named_and_leaves_the_cache_intact(make, form, name, value, cause):
    backend = make("paged", **PAGED[form])
    batch, cache = cached_batch(backend, [4, 1], [9, 20])
    plan, before = backend.plan(batch), copy.deepcopy(cache)
    good = dict(zip("qkv", random_inputs(backend, (5,), (5,)), strict=False))
    plan.run(**good, cache=copy.deepcopy(cache), **keywords_for(backend, [4, 1], [9, 20]))
    value = value.to(backend.device) if torch.is_tensor(value) else value
    with pytest.raises(accel.InvalidInputError, match=cause):
        plan.run(**good | {name: value}, cache=cache)
    for now, then in zip(stores_of(cache), stores_of(before), strict=True):
        assert torch.equal(now.float(), then.float())


@pytest.mark.parametrize(
    ("fields", "others", "cause"),
    [
        ({"kv_dtype": FP8}, {}, "expected torch.float8_e4m3fn"),
        ({"kv_dtype": FP8}, {"kv_dtype": torch.int8}, "cache.key is torch.int8"),
        ({}, {"kv_dtype": FP8}, "cache.key is torch.float8_e4m3fn"),
        ({"latent": True}, {}, "cache has a value store"),
        ({}, {"latent": True}, "cache has no value store"),
    ],
    ids=str,
)
def test_a_cache_of_another_format_is_refused_unwritten(make, fields, others, cause):
    backend = make("paged", **fields)
    cache = make("paged", block_size=backend.block_size, **others).new_cache(1)
    plan = backend.plan(accel.Batch(query_lens=[2], kv_lens=[2], block_tables=[[0]]))
    with pytest.raises(accel.InvalidInputError, match=cause):
        plan.run(*random_inputs(backend, (2,), (2,))[:3], cache)
    assert not cache.key.float().any()

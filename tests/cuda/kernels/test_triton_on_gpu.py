"""What only a GPU shows of TRITON_ATTN: tensor descriptors, graphs, and its own reading of fp8."""

import copy
import dataclasses
import math

import pytest
import torch

import accel
from accel.testing.samples import random_spans
from tests import support
from tests.backends.helpers import cached_batch, first_rows
from tests.backends.test_device_plans import MIXED, Engine
from tests.backends.test_features import FP8, PAGED
from tests.backends.test_memory_layout import among_other_heads, heads_first
from tests.support import assert_same, keywords_for, random_inputs, reference_for

pytestmark = pytest.mark.gpu


@pytest.fixture(params=[False, True], ids=["alone", "paired"])
def each_long_tile(request, monkeypatch):
    from accel.kernels.triton import builder

    monkeypatch.setattr(builder, "pairing_pays", lambda *_: request.param)


def make(layout, **fields):
    layer = {"num_heads": 8, "num_kv_heads": 2, "head_size": 128, "dtype": torch.bfloat16}
    spec = support.make_spec(layout, **layer | fields)
    return copy.copy(accel.get_platform("cuda").get_attn_backend(spec, "TRITON_ATTN"))  # a new one


def captured(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return lambda: graph.replay() or result


@pytest.mark.parametrize("window", [None, 300])
def test_long_tiles_take_any_strides(each_long_tile, window):
    backend = make("dense", window=window)
    q, k, v, _ = random_inputs(backend, (3, 400), (3, 777))
    for inputs in (
        [q, heads_first(k), among_other_heads(v)],
        [q, k[:1].expand_as(k), v[:, :, :1].expand_as(v)],
        [q[:1], k[:1, :500], v[:1, :1].expand(1, 500, -1, -1)],
    ):
        assert_same(backend.run(*inputs), reference_for(backend).run(*inputs))


def test_long_tiles_read_nothing_of_the_next_sequence(each_long_tile):
    backend, batch = make("packed"), accel.Batch(query_lens=[333, 500])
    q, k, v, _ = random_inputs(backend, (833,), (833,))
    expected = reference_for(backend).plan(batch).run(q, k, v)
    assert_same(backend.plan(batch).run(q, k, v), expected)
    v[333:] = math.nan
    assert_same(backend.plan(batch).run(q, k, v)[:333], expected[:333])


def test_a_graph_follows_its_block_mask(each_long_tile):
    backend = make("dense", sparse_block=128)
    q, k, v, _ = random_inputs(backend, (2, 700), (2, 1000))
    blocks = torch.ones(2, 8, 6, 8, dtype=torch.bool, device=q.device)
    replay = captured(lambda: backend.run(q, k, v, block_mask=blocks))
    blocks.bernoulli_(0.4)
    assert_same(replay(), reference_for(backend).run(q, k, v, block_mask=blocks))


@pytest.mark.parametrize("name", ["together", "latent_top_k_fp8"])
def test_a_graph_follows_spans_trees_and_indices(name):
    backend = make("paged", **PAGED[name])
    engine, replay, held = Engine(backend, MIXED), None, {}
    q, _, _, sinks = random_inputs(backend, (33 + MIXED.max_query_len,), (0,))
    for query_lens, kv_lens in (([1, 30, 2], [300, 64, 2]), ([20, 13], [300, 170])):
        batch = engine.fill(query_lens, kv_lens)
        batch = dataclasses.replace(batch, spans=random_spans(backend.spec, kv_lens))
        engine.plan.refresh(batch if batch.spans else None)
        given = keywords_for(backend, [*query_lens, MIXED.max_query_len], [*kv_lens, 9], sinks)
        for key, tensor in given.items():
            held.setdefault(key, tensor).copy_(tensor)
        replay = replay or captured(lambda: engine.plan.run(q, None, None, engine.cache, **held))
        own = {key: x[:33] if x.ndim == 2 else x for key, x in given.items()}
        expected = reference_for(backend).plan(batch).run(q[:33], None, None, engine.cache, **own)
        assert_same(first_rows(replay(), 33), expected)


def test_wild_key_indices_are_ignored():
    backend = make("paged", **PAGED["latent_top_k_fp8"])
    batch, cache = cached_batch(backend, [2, 1], [90, 700])
    *inputs, _ = random_inputs(backend, (3,), (3,))
    picks = torch.randint(-(2**31), 2**31, (3, 2048), dtype=torch.int32, device=backend.device)
    picks[:, :1024] = torch.randperm(1024) - 100
    expected = reference_for(backend).plan(batch).run(*inputs, cache, key_indices=picks)
    assert_same(backend.plan(batch).run(*inputs, cache, key_indices=picks), expected)


def test_fp8_is_read_as_on_a_card_without_the_type(monkeypatch):
    from accel.kernels.triton import launcher

    monkeypatch.setattr(launcher, "converts_fp8", lambda _: False)
    support.check_paged(make("paged", kv_dtype=FP8, head_size=64), [1, 40, 3], [600, 90, 3])

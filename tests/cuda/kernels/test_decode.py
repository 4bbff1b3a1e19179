"""The Hopper decode kernel's own paths, on a GPU."""

import math
import random

import pytest
import torch

import accel
from tests.cuda.kernels.test_hopper import EVERYTHING, hopper
from tests.support import (
    assert_same,
    check_paged,
    random_cache,
    random_inputs,
    reference_for,
    shuffled_tables,
)

pytestmark = pytest.mark.gpu
FORMS = {
    "usual": {},
    "everything": EVERYTHING | {"window": 700},
    "encoder-window": {"attn_type": "encoder", "window": 3},
    "cross": {"attn_type": "encoder_decoder", "head_size": 64, "num_heads": 2, "has_sinks": True},
    "odd": {"head_size": 72, "value_head_size": 40, "num_heads": 14, "block_size": 8},
    "narrow": {"head_size": 8, "num_heads": 6, "block_size": 24, "window": 300},
    "long-blocks": {"head_size": 64, "block_size": 64, "window": 250},
    "one-token-blocks": {"block_size": 1},
    "small-blocks-window": EVERYTHING | {"head_size": 64, "block_size": 12, "window": 301},
    "small-blocks-odd": {"head_size": 200, "value_head_size": 40, "block_size": 2},
    "wide": {"head_size": 256},
    "uneven": {"head_size": 192, "value_head_size": 128, "num_heads": 32},
    "one-kv-head": {"num_kv_heads": 1},
    "more-heads-than-sms": {"num_heads": 150, "num_kv_heads": 150, "head_size": 16},
}


def most_queries(backend):
    return 16 // backend.spec.group_size


@pytest.mark.parametrize("fields", FORMS.values(), ids=FORMS)
def test_batches_of_every_kind(fields):
    backend, rng = hopper("paged", **fields), random.Random(0)
    most, size = most_queries(backend), backend.block_size
    for count, longest in ((1, 20000), (3, 3000), (40, 900), (300, 40), (7, 2)):
        query_lens = [most] + [rng.randint(0, most) for _ in range(count - 1)]
        kv_lens = [longest] + [rng.randint(0, longest) for _ in range(count - 1)]
        check_paged(backend, query_lens, kv_lens)
    query_lens = [rng.randint(0, most) for _ in range(30)]
    kv_lens = [3072 + queries + rng.choice([0, 5, 900]) for queries in query_lens]
    check_paged(backend, query_lens, kv_lens, shared_blocks=3072 // size)


@pytest.mark.parametrize("fields", FORMS.values(), ids=FORMS)
def test_slots_that_no_query_sees_may_hold_nan(fields):
    backend, kv_lens = hopper("paged", **fields), [1, 17, 1003, 2049]
    tables, blocks = shuffled_tables(kv_lens, backend.block_size)
    batch = accel.Batch(
        query_lens=[1] * 4, kv_lens=kv_lens, new_kv_lens=[0] * 4, block_tables=tables
    )
    cache, (q, *_, sinks) = random_cache(backend, blocks), random_inputs(backend, (4,), (0,))
    expected = reference_for(backend).plan(batch).run(q, None, None, cache, sinks=sinks)
    for table, keys in zip(tables, kv_lens, strict=True):
        at = torch.arange(len(table) * backend.block_size)
        at = at[(at >= keys) | (at < keys - (backend.spec.window or keys))]
        place = torch.tensor(table)[at // backend.block_size], at % backend.block_size
        cache.key[place] = cache.value[place] = math.nan
    assert_same(backend.plan(batch).run(q, None, None, cache, sinks=sinks), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("growth", [0.5, 6.0, 300.0])
def test_scores_that_keep_rising_are_rescaled(dtype, growth):
    backend, count = hopper("paged", dtype=dtype), 70
    batch = accel.Batch(
        query_lens=[2] * count,
        kv_lens=[1024] * count,
        block_tables=torch.arange(count * 64).view(count, 64),
    )
    cache, (q, *_) = random_cache(backend, count * 64), random_inputs(backend, (2 * count,), (0,))
    q[..., 0] = torch.randint(-1, 2, q.shape[:-1]) * 128**0.5
    cache.key[..., 0] = (torch.arange(count * 64) % 64 // 7 * growth)[:, None, None]
    results = (
        each.plan(batch).run(q, None, None, cache) for each in (backend, reference_for(backend))
    )
    assert_same(*results)


def captured(plan, *inputs, **options):
    plan.run(*inputs, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(3):
            result = plan.run(*inputs, **options)
    return graph, result


def test_a_graph_follows_a_prefix_that_comes_and_goes():
    backend = hopper("paged", has_sinks=True)
    room = accel.Capacity(sequences=40, tokens=90, max_query_len=2, max_kv_len=4000)
    plan = backend.plan(accel.Batch(query_lens=[], kv_lens=[], block_tables=[]), room)
    cache, (q, *_, sinks) = random_cache(backend, 8000), random_inputs(backend, (90,), (0,))
    graph, (out, lse) = captured(plan, q, None, None, cache, sinks=sinks)
    for count, shared_blocks in ((40, 200), (30, 0), (0, 0), (33, 100), (1, 0)):
        query_lens, kv_lens = [1, 2] * 20, range(3210, 4000, 19)
        tables, _ = shuffled_tables(kv_lens[:count], 16, shared_blocks)
        batch = accel.Batch(
            query_lens=query_lens[:count], kv_lens=kv_lens[:count], block_tables=tables
        )
        plan.update(batch)
        graph.replay()
        rows = sum(batch.query_lens)
        expected = reference_for(backend).plan(batch).run(q[:rows], None, None, cache, sinks=sinks)
        assert_same((out[:rows], lse[:rows]), expected)
        assert not out[rows:].any()


def test_graphs_of_one_plan_may_be_replayed_at_once():
    """Their CTAs fit the chip side by side, and each sequence is split among many CTAs."""
    backend, kv_lens = hopper("paged", num_kv_heads=1), [3000, 2000]
    tables, blocks = shuffled_tables(kv_lens, 16)
    plan = backend.plan(accel.Batch(query_lens=[1, 1], kv_lens=kv_lens, block_tables=tables))
    cache, runs = random_cache(backend, blocks), []
    for _ in range(3):
        q, *_ = random_inputs(backend, (2,), (0,))
        graph, (out, _) = captured(plan, q, None, None, cache)
        runs.append((torch.cuda.Stream(), graph, out, q, plan.run(q, None, None, cache)[0], []))
    torch.cuda.synchronize()
    for stream, *_ in runs:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(20_000_000)  # so that all are queued before any starts
    for stream, graph, out, _, _, copies in runs * 50:
        with torch.cuda.stream(stream):
            out.fill_(math.nan)
            graph.replay()
            copies.append(out.clone())
    torch.cuda.synchronize()
    assert all(torch.equal(copy, expected) for *_, expected, copies in runs for copy in copies)

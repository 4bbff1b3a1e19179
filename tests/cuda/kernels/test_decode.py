"""The decode kernel's own paths, on a GPU, in both backends that have it."""

import math
import random
from itertools import pairwise

import pytest
import torch

import accel
from tests.backends.helpers import cached_batch
from tests.backends.refusals import backend_or_skip
from tests.cuda.kernels.test_hopper import EVERYTHING
from tests.support import (
    assert_same,
    check_paged,
    make_spec,
    random_cache,
    random_inputs,
    reference_for,
    shuffled_tables,
)

pytestmark = pytest.mark.gpu
FP8, INT8 = {"kv_dtype": torch.float8_e4m3fn}, {"kv_dtype": torch.int8}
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
    "short-window": {"window": 128, "head_size": 64, "num_heads": 16, "has_sinks": True},
    "one-kv-head": {"num_kv_heads": 1},
    "more-heads-than-sms": {"num_heads": 150, "num_kv_heads": 150, "head_size": 16},
    "fp8": FP8,
    "int8": INT8,
    "fp8-everything": FP8 | EVERYTHING | {"window": 700, "head_size": 64, "block_size": 8},
    "fp8-wide": FP8 | {"head_size": 256, "value_head_size": 144, "block_size": 1},
    "int8-odd": INT8 | {"head_size": 80, "value_head_size": 48, "num_heads": 14, "block_size": 12},
}


@pytest.fixture(params=["HOPPER_ATTN", "AMPERE_ATTN"])
def paged(request):
    def make(attn_type="decoder", **fields):
        usual = {"dtype": torch.bfloat16, "head_size": 128, "num_heads": 8, "return_lse": True}
        spec = make_spec("paged", attn_type, **usual | fields)
        return backend_or_skip(accel.get_platform("cuda"), spec, request.param, may_be_absent=True)

    return make


def most_queries(backend):
    return 16 // backend.spec.group_size


@pytest.mark.parametrize("fields", FORMS.values(), ids=FORMS)
def test_batches_of_every_kind(paged, fields):
    backend, rng = paged(**fields), random.Random(0)
    most, size = most_queries(backend), backend.block_size
    for count, longest in ((1, 20000), (3, 3000), (40, 900), (300, 40), (7, 2)):
        query_lens = [most] + [rng.randint(0, most) for _ in range(count - 1)]
        kv_lens = [longest] + [rng.randint(0, longest) for _ in range(count - 1)]
        check_paged(backend, query_lens, kv_lens)
    query_lens = [rng.randint(0, most) for _ in range(30)]
    kv_lens = [3072 + queries + rng.choice([0, 5, 900]) for queries in query_lens]
    check_paged(backend, query_lens, kv_lens, shared_blocks=3072 // size)


@pytest.mark.parametrize("fields", FORMS.values(), ids=FORMS)
def test_slots_that_no_query_sees_may_hold_nan(paged, fields):
    backend, kv_lens = paged(**fields), [1, 17, 1003, 2049]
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
        for store in (cache.key, cache.value):
            store.view(torch.uint8)[place] = 0xFF  # a NaN in each float type
    assert_same(backend.plan(batch).run(q, None, None, cache, sinks=sinks), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("growth", [0.5, 6.0, 300.0])
def test_scores_that_keep_rising_are_rescaled(paged, dtype, growth):
    backend, count = paged(dtype=dtype), 70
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


@pytest.mark.parametrize("size", [128, 256, 512])
def test_scores_far_below_zero_are_combined(paged, size):
    backend = paged(head_size=size)
    batch, cache = cached_batch(backend, [1, 2], [2900, 40])
    q, *_ = random_inputs(backend, (3,), (0,))
    q[..., 0], cache.key[..., 0] = size**0.5, -200
    results = (
        each.plan(batch).run(q, None, None, cache) for each in (backend, reference_for(backend))
    )
    assert_same(*results)


def check_every_byte(backend):
    """A sequence has one key, so its output is the value, and its lse is the score."""
    spec, count = backend.spec, 256
    stored = torch.arange(count, dtype=torch.uint8, device="cuda").view(spec.kv_dtype)
    cache, scales = backend.new_cache(count), torch.tensor([0.25, 3.0], device="cuda")
    cache = accel.KVCache(cache.key, cache.value, scales, scales.flip(0))
    rows, columns = torch.arange(count), torch.arange(count) % spec.head_size
    tables = [[block] for block in range(count)]
    plan = backend.plan(
        accel.Batch(query_lens=[1] * count, kv_lens=[1] * count, block_tables=tables)
    )
    q = torch.zeros(count, spec.num_heads, spec.head_size, dtype=spec.dtype, device="cuda")
    q[rows, :, columns] = 1
    cache.value.view(torch.uint8)[rows, 0, :, columns] = stored.view(torch.uint8)[:, None]
    out, _ = plan.run(q, None, None, cache)
    cache.key.copy_(cache.value)
    _, lse = plan.run(q, None, None, cache)
    numbers, by_head = stored.float()[:, None], scales.repeat_interleave(spec.group_size)
    values = torch.zeros_like(out)
    values[rows, :, columns] = (numbers * by_head.flip(0)).to(spec.dtype)
    torch.testing.assert_close(out, values, atol=0, rtol=0, equal_nan=True)
    scores, is_number = numbers * by_head * spec.scale, ~numbers.isnan()[:, 0]
    torch.testing.assert_close(lse[is_number], scores[is_number], atol=1e-6, rtol=1e-5)
    assert lse[~is_number].isnan().all()


@pytest.mark.parametrize("fields", [FP8, INT8], ids=["fp8", "int8"])
def test_every_byte_is_widened_exactly(paged, fields):
    check_every_byte(paged(**fields))


@pytest.mark.parametrize("size", [1e-30, 1e-6, 1e6, 1e30])
def test_an_8_bit_cache_takes_bf16_queries_past_the_range_of_fp16(paged, size):
    backend = paged(**FP8)
    batch, cache = cached_batch(backend, [2, 1], [900, 40])
    q, *_ = random_inputs(backend, (3,), (0,))
    q[..., 5] *= 1e4  # an outlier must not flush the other channels
    cache.key.view(torch.uint8)[..., 5] = 0
    cache.key_scale.div_(size)
    results = (
        each.plan(batch).run(q * size, None, None, cache)
        for each in (backend, reference_for(backend))
    )
    assert_same(*results)


def captured(plan, *inputs, **options):
    plan.run(*inputs, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(3):
            result = plan.run(*inputs, **options)
    return graph, result


def test_a_graph_follows_a_prefix_that_comes_and_goes(paged):
    backend = paged(has_sinks=True)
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


@pytest.mark.parametrize("shared_blocks", [0, 1000])
@pytest.mark.parametrize("tokens", [4, 64], ids=["decode_first", "tiles_first"])
def test_in_a_graph_each_run_waits_for_the_one_before(paged, shared_blocks, tokens):
    """A few SMs stay free, so an idle kernel ends long before the busy one does."""
    backend, kv_lens = paged(num_heads=32, num_kv_heads=8), [20_000] * 4
    tables, blocks = shuffled_tables(kv_lens, 16, shared_blocks)
    room = accel.Capacity(sequences=4, tokens=tokens, max_query_len=tokens, max_kv_len=20_000)
    starts, lens, tables = (torch.tensor(x).int().cuda() for x in (range(5), kv_lens, tables))
    plan = backend.plan_on_device(room, query_start_loc=starts, kv_lens=lens, block_tables=tables)
    plan.refresh()
    cache, (q, *_) = random_cache(backend, blocks), random_inputs(backend, (tokens,), (0,))
    rows = torch.stack([q] * 5)

    def layers():
        for before, after in pairwise(rows):
            plan.run(before, None, None, cache, out=after)
        return rows.clone()

    expected = layers()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = layers()
    for _ in range(20):
        rows[1:] = math.nan
        graph.replay()
        assert torch.equal(result, expected)


def test_graphs_of_one_plan_may_be_replayed_at_once(paged):
    """Their CTAs fit the chip side by side, and each sequence is split among many CTAs."""
    backend, kv_lens = paged(num_kv_heads=1), [3000, 2000]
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

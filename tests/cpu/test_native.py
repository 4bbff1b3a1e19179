"""What is particular to CPU_ATTN. The suite for all backends covers its meaning."""

import math
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch

import accel
from accel.cpu import threads
from tests.backends.helpers import assert_identical, cached_batch, inputs_for
from tests.support import assert_same, check_packed, check_paged, make_spec, reference_for

CPU = accel.get_platform("cpu")
DTYPES = torch.bfloat16, torch.float16, torch.float32
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)


def make(layout="paged", attn_type="decoder", **fields):
    return CPU.get_attn_backend(make_spec(layout, attn_type, **fields), "CPU_ATTN")


@pytest.fixture
def set_threads():
    usual = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(usual)


@pytest.fixture
def ask_for_threads(monkeypatch):
    """For the kernel alone, as torch's own operators crawl with more threads than cores."""
    monkeypatch.setattr(threads, "run_on_team", lambda: None)
    return lambda count: monkeypatch.setattr(torch, "get_num_threads", lambda: count)


def long_decode():
    backend = make()
    batch, cache = cached_batch(backend, [1, 2], [3000, 700])
    q = inputs_for(backend, [1, 2], [0])[0]
    return lambda: backend.plan(batch).run(q, None, None, cache)


@each_dtype
@pytest.mark.parametrize("sizes", [(64, 64), (80, 48), (7, 33)], ids=str)
def test_every_width_of_panel_and_edge_of_a_tile(dtype, sizes):
    fields = {"head_size": sizes[0], "value_head_size": sizes[1], "return_lse": True}
    queries = [1, 2, 3, 5, 8, 9, 16, 17, 32, 33, 70, 1, 530]
    keys = [1, 33, 31, 32, 95, 97, 96, 17, 193, 30, 191, 65, 531]
    check_paged(make(num_heads=2, dtype=dtype, **fields), queries, keys)


@pytest.mark.parametrize("count", [3, 64])
@pytest.mark.parametrize("heads", [(6, 2), (20, 20)], ids=str)
@pytest.mark.parametrize("window", [None, 600])
def test_splits_among_threads_join_up(ask_for_threads, count, heads, window):
    ask_for_threads(count)
    fields = {"has_sinks": True, "return_lse": True, "head_size": 32, "window": window}
    backend = make("packed", num_heads=heads[0], num_kv_heads=heads[1], **fields)
    check_packed(backend, [1, 4, 40, 2, 3], [2100, 600, 1000, 0, 5])


@each_dtype
def test_an_engines_cache_gives_the_same_bits(dtype):
    backend, queries = make(dtype=dtype), [1, 4, 40]
    batch, cache = cached_batch(backend, queries, [100, 70, 130])
    q, plan = inputs_for(backend, queries, [0])[0], backend.plan(batch)
    expected, both = plan.run(q, None, None, cache), torch.cat([cache.key, cache.value], -1)
    head_first = both.transpose(1, 2).contiguous().transpose(1, 2)
    size_first = both.transpose(1, 3).contiguous().transpose(1, 3)
    for store in (both, head_first, size_first):
        assert_identical(plan.run(q, None, None, accel.KVCache(*store.chunk(2, -1))), expected)

    slots = [np.add.outer(np.array(row) * 16, range(16)).ravel() for row in batch.block_tables]
    tokens = accel.KVCache(*both.flatten(0, 1)[:, None].chunk(2, -1))
    batch = accel.Batch(query_lens=queries, kv_lens=batch.kv_lens, block_tables=slots)
    plan = make(dtype=dtype, block_size=1).plan(batch)
    assert_identical(plan.run(q, None, None, tokens), expected)


@pytest.mark.parametrize(
    "stored", [torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.int8], ids=str
)
def test_every_stored_number_is_read_exactly(stored):
    is_quantized = stored.itemsize == 1
    bits = torch.arange(256**stored.itemsize).to(torch.int8 if is_quantized else torch.int16)
    values = bits.view(stored).view(-1, 1, 1, 256)
    dtypes = {"kv_dtype": stored} if is_quantized else {"dtype": stored}
    backend = make(num_heads=1, num_kv_heads=1, head_size=256, block_size=1, **dtypes)
    ones, tables = [1] * len(values), np.arange(len(values))[:, None]
    plan = backend.plan(accel.Batch(query_lens=ones, kv_lens=ones, block_tables=tables))
    q = torch.zeros(len(values), 1, 256, dtype=backend.spec.dtype)
    out = plan.run(q, None, None, accel.KVCache(torch.zeros_like(values), values))
    torch.testing.assert_close(out, values[:, 0].to(out.dtype), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_the_output_is_rounded_to_nearest_and_ties_to_even(dtype):
    """The mean of two neighbours is a tie."""
    low = torch.arange(1 << 8, 0x7B00, dtype=torch.int16).view(-1, 1, 256)
    v = torch.stack([low, low + 1], 1).view(dtype)
    backend = make("packed", "encoder", num_heads=1, num_kv_heads=1, head_size=256, dtype=dtype)
    plan = backend.plan(accel.Batch(query_lens=[1] * len(v), kv_lens=[2] * len(v)))
    out = plan.run(torch.zeros_like(v[:, 0]), torch.zeros_like(v).flatten(0, 1), v.flatten(0, 1))
    assert_identical(out, v.double().mean(1).to(dtype))


@pytest.mark.parametrize("softcap", [None, 1e-3, 30.0, 1e6, 1e300])
def test_float32_keeps_its_digits(softcap):
    """One query over two keys, of which the second has a logit of 0."""
    sizes = {"num_heads": 1, "num_kv_heads": 1, "head_size": 1, "scale": 1.0}
    backend = make("packed", "encoder_decoder", softcap=softcap, **sizes)
    q = torch.linspace(-10, 10, 2001).view(-1, 1, 1)
    k = torch.tensor([1.0, 0.0]).view(-1, 1, 1)
    batch = accel.Batch(query_lens=[len(q)], kv_lens=[2])
    out, expected = (each.plan(batch).run(q, k, k) for each in (backend, reference_for(backend)))
    torch.testing.assert_close(out, expected, atol=0, rtol=3e-6 if softcap else 6e-7)


@each_dtype
def test_a_nan_in_a_query_stays_in_its_row(dtype):
    backend = make("packed", dtype=dtype)
    q, k, v, _ = inputs_for(backend, [1, 20], [50, 50])
    q[0, 1, 3] = q[7, 2, 0] = math.nan
    out = backend.plan(accel.Batch(query_lens=[1, 20], kv_lens=[50, 50])).run(q, k, v)
    assert torch.equal(out.isnan(), q.isnan().any(-1, keepdim=True).expand_as(out))


@pytest.mark.parametrize("count", [1, 3])
def test_it_runs_on_as_many_of_torchs_threads_as_torch_does(set_threads, count):
    run = long_decode()
    expected = run()

    def in_a_new_thread():  # which has no team yet
        torch.set_num_threads(count)
        before = {thread.id for thread in psutil.Process().threads()}
        return run(), {thread.id for thread in psutil.Process().threads()} - before

    with ThreadPoolExecutor(1) as pool:
        out, started = pool.submit(in_a_new_thread).result()
    assert_same(out, expected)
    assert len(started) == count - 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_it_survives_a_fork_after_its_threads_have_run(set_threads):
    run = long_decode()
    set_threads(2)
    expected = run().numpy()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(run().numpy(), expected), daemon=True
    )
    child.start()
    child.join(60)
    assert child.exitcode == 0

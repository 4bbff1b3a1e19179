"""Threads, many plans at once, and life after an error."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import pytest
import torch

import accel
from tests.backends.helpers import (
    assert_identical,
    cached_batch,
    copy_of,
    expected_for,
    inputs_for,
)
from tests.support import assert_same


def job(backend, query_lens, kv_lens):
    """A batch, the arguments of `run`, and the right result."""
    batch, cache = cached_batch(backend, query_lens, kv_lens)
    arguments = (*inputs_for(backend, query_lens, query_lens)[:3], cache)
    return batch, arguments, expected_for(backend, batch, *arguments)


@pytest.fixture
def restless_threads():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


def test_two_threads_on_two_streams_share_a_backend(make, restless_threads):
    backend = make("paged")
    is_gpu = backend.device.type == "cuda"
    steps = ([1, 1], [3000, 70]), ([1] * 90, [*range(50, 140)]), ([200, 1], [300, 900])
    jobs = [[job(backend, *step) for step in steps] * (30 if is_gpu else 2) for _ in range(2)]
    accel.get_platform(backend.device.type).synchronize()

    def serve(own):
        with torch.cuda.stream(torch.cuda.Stream()) if is_gpu else nullcontext():
            return [backend.plan(batch).run(*arguments) for batch, arguments, _ in own]

    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(serve, jobs))
    accel.get_platform(backend.device.type).synchronize()
    for own, outs in zip(jobs, results, strict=True):
        for (*_, expected), out in zip(own, outs, strict=True):
            assert_same(out, expected)


def test_many_plans_alive_at_once(make):
    backend = make("paged")
    jobs = [job(backend, [1, 1 + i % 3], [1 + 7 * i, 700 - 3 * i]) for i in range(60)]
    plans = [backend.plan(batch) for batch, *_ in jobs]
    for i in torch.randperm(len(jobs)).tolist():
        assert_same(plans[i].run(*jobs[i][1]), jobs[i][2])


def test_a_refused_call_leaves_the_plan_and_the_cache_as_they_were(make):
    backend = make("paged")
    batch, (q, k, v, cache), expected = job(backend, [5, 1], [40, 17])
    plan, before = backend.plan(batch), copy_of(cache)
    for bad in (
        lambda: plan.run(q[:-1], k, v, cache),
        lambda: plan.run(q, k, v[:, :1], cache),
        lambda: plan.run(q, k, v, cache, out=q[:-1]),
        lambda: plan.run(q, k, v, cache, sinks=q[0, :, 0]),
        lambda: plan.run(q, k, v, accel.KVCache(cache.key[:1], cache.value[:1])),
    ):
        with pytest.raises(accel.InvalidInputError):
            bad()
        assert_identical((cache.key, cache.value), (before.key, before.value))
    assert_same(plan.run(q, k, v, cache), expected)


@contextmanager
def no_more_memory():
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(0.0)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
def test_the_call_after_an_out_of_memory_error_works(make):
    backend = make("paged")
    batch, (q, k, v, cache), expected = job(backend, [64] * 100, [90] * 100)
    written, plan = copy_of(cache), backend.plan(batch)
    plan.run(q, k, v, written)
    name, outs = plan.backend_name, []
    with no_more_memory(), pytest.raises(torch.OutOfMemoryError):
        for _ in range(1000):  # until what the allocator still holds is used up
            outs.append(plan.run(q, k, v, cache))
    for each in (plan, backend.plan(batch)):
        assert_same(each.run(q, k, v, cache), expected)
        assert each.backend_name == name
    assert_identical((cache.key, cache.value), (written.key, written.value))

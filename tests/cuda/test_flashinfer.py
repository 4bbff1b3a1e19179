"""FlashInfer's wrappers: which family runs, and who holds each wrapper when."""

import sys

import pytest
import torch

import accel
from accel.errors import BuildError
from tests.cuda.standins.runtime import Stream
from tests.support import (
    assert_same,
    check_paged,
    make_spec,
    random_cache,
    random_inputs,
    reference_for,
)


@pytest.fixture
def platform(nvidia):
    return nvidia((9, 0), "flashinfer")


def backend_for(platform, layout, **fields):
    spec = make_spec(layout, **{"dtype": torch.bfloat16} | fields)
    return platform.get_attn_backend(spec, "FLASHINFER_ATTN")


def wrappers_made():
    return sys.modules["flashinfer"].BatchPrefillWithPagedKVCacheWrapper.made


def decode(length):
    return accel.Batch(query_lens=[1], kv_lens=[length], block_tables=[[0, 1, 2]])


@pytest.mark.parametrize(
    ("query_lens", "kv_lens", "family"),
    [
        ([1] * 4, [100] * 4, "fa2"),
        ([4] * 4, [100] * 4, "fa2"),
        ([128, 100], [200, 100], "fa3"),
        ([128] + [1] * 8, [128] + [200] * 8, "fa2"),
    ],
)
def test_fa3_runs_only_where_queries_fill_its_tiles(platform, query_lens, kv_lens, family):
    check_paged(backend_for(platform, "paged"), query_lens, kv_lens)
    assert platform.runtime.calls == [family]


def test_fa3_is_for_hopper_alone(nvidia):
    platform = nvidia((7, 5), "flashinfer")
    check_paged(backend_for(platform, "paged", dtype=torch.float16), [128], [128])
    assert set(platform.runtime.calls) == {"fa2"}


def test_each_live_plan_has_a_wrapper_and_dead_ones_pass_theirs_on(platform):
    backend = backend_for(platform, "paged")
    cache, q = random_cache(backend, 3), random_inputs(backend, (1,), (0,))[0]
    with torch.inference_mode():
        plans = {length: backend.plan(decode(length)) for length in (5, 40)}
    for length in range(1, 10):
        backend.plan(decode(length))
    assert wrappers_made() == 3
    for length, plan in plans.items():
        expected = reference_for(backend).plan(decode(length)).run(q, None, None, cache)
        assert_same(plan.run(q, None, None, cache), expected)


def test_a_wrapper_is_not_lent_while_the_device_copies_its_plan(platform):
    backend = backend_for(platform, "paged")
    platform.runtime.is_busy = True
    for length in (1, 2, 3):
        backend.plan(decode(length))
    assert wrappers_made() == 3


def test_streams_that_share_a_wrapper_wait_for_each_other(platform):
    backend, runtime = backend_for(platform, "paged"), platform.runtime
    plan, planner, runner = backend.plan(decode(5)), runtime.stream, Stream()
    runtime.stream = runner
    plan.run(random_inputs(backend, (1,), (0,))[0], None, None, backend.new_cache(3))
    assert len(runner.awaited) == 1
    del plan
    runtime.stream = planner
    backend.plan(decode(7))
    assert planner.awaited == [runner]


def test_a_captured_dense_call_keeps_its_wrapper(platform):
    backend = backend_for(platform, "dense")
    q, k, v, _ = random_inputs(backend, (1, 3), (1, 5))
    backend.run(q, k, v)
    platform.runtime.is_capturing = True
    backend.run(q, k, v)
    with pytest.raises(accel.UnsupportedError, match="run this shape once"):
        backend.run(q[:, :2], k, v)
    platform.runtime.is_capturing = False
    (
        backend._dense_kernel_for.cache_clear(),
        backend._checked_calls.clear(),
    )  # as when shapes are many
    backend.run(q, k, v)
    assert wrappers_made() == 2


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size"), [(32, 8, 128), (128, 128, 256), (64, 1, 64)], ids=str
)
@pytest.mark.parametrize(
    ("sequences", "queries"), [(1, 1), (1024, 1), (64, 4), (2, 100_000), (2000, 130)]
)
def test_buffers_are_as_large_as_the_planner_needs(
    platform, monkeypatch, heads, kv_heads, size, sequences, queries
):
    """The stand-in refuses a plan that overflows, and only looks at the buffers' sizes."""
    monkeypatch.setattr(
        "accel_cuda.backends.flashinfer_wrappers._bytes",
        lambda count, device: torch.empty(count, dtype=torch.uint8, device="meta"),
    )
    backend = backend_for(
        platform, "packed", num_heads=heads, num_kv_heads=kv_heads, head_size=size
    )
    sizes = {"tokens": sequences * queries, "max_query_len": queries, "max_kv_len": queries}
    for capacity in (None, accel.Capacity(sequences=sequences, **sizes)):
        plan = backend.plan(accel.Batch(query_lens=[queries] * sequences), capacity)
        assert plan.num_tokens == sequences * queries


def test_a_release_that_moved_its_workspace_is_refused(platform):
    def reset(self, float_workspace_buffer, int_workspace_buffer):
        self._workspace = vars(self).pop("_float_workspace_buffer")

    sys.modules["flashinfer"].BatchPrefillWithPagedKVCacheWrapper.reset_workspace_buffer = reset
    with pytest.raises(BuildError, match="keeps its workspace"):
        backend_for(platform, "paged").plan(decode(5))
    automatic = platform.get_attn_backend(make_spec("paged", dtype=torch.bfloat16))
    assert automatic.plan(decode(5)).backend_name == "TORCH_SDPA"

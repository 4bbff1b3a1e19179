"""The 8-bit cache, ALiBi and chunks on the vendors' kernels, over the stand-ins."""

import functools
import math

import pytest
import torch

import accel
from accel.testing.tolerance import FP8_MATMUL_ERROR
from tests.backends.helpers import cached_batch, copy_of
from tests.backends.test_device_plans import DECODE, MIXED, Engine
from tests.cuda.test_adapters import ADAPTERS, BATCHES, CAPACITY
from tests.support import (
    assert_same,
    check_dense,
    check_packed,
    check_paged,
    keywords_for,
    make_spec,
    random_inputs,
    reference_for,
)

FP8 = torch.float8_e4m3fn
ALIBI = {"has_alibi": True}
TAKEN = [
    ("flash-2", ALIBI),
    ("vllm-2", ALIBI | {"window": 20, "softcap": 2.0}),
    ("vllm-2", ALIBI | {"attn_type": "encoder"}),
    ("flash-3", {"chunk": 32, "has_sinks": True, "return_lse": True}),
    ("flashinfer", {"kv_dtype": FP8}),
    ("flashinfer", {"kv_dtype": FP8, "window": 20, "softcap": 2.0, "has_sinks": True}),
]


@pytest.fixture
def make(nvidia):
    def backend(adapter, layout="paged", **fields):
        name, capability, packages, _ = ADAPTERS[adapter]
        spec = make_spec(layout, **{"dtype": torch.bfloat16} | fields)
        return machine(capability, *packages).get_attn_backend(spec, name)

    machine = functools.cache(nvidia)
    return backend


@pytest.mark.parametrize(("adapter", "fields"), TAKEN, ids=str)
def test_every_layout_and_plan(make, adapter, fields):
    paged = make(adapter, **fields)
    for capacity in (None, CAPACITY):
        for lengths in BATCHES:
            check_paged(paged, *lengths, capacity=capacity)
        if "kv_dtype" not in fields:
            check_packed(make(adapter, "packed", **fields), *BATCHES[2], capacity)
    for sizes in () if "kv_dtype" in fields else ((2, 1, 40), (1, 70, 90), (2, 50, 7)):
        check_dense(make(adapter, "dense", **fields), *sizes)
    for room, query_lens in ((DECODE, [1, 1]), (MIXED, [70, 3])):
        engine = Engine(paged, room)
        batch = engine.fill(query_lens, [300, 41])
        engine.plan.refresh(batch)
        q, _, _, sinks = random_inputs(paged, (sum(query_lens),), (0,))
        inputs, given = (q, None, None, engine.cache), keywords_for(paged, [], [], sinks)
        expected = reference_for(paged).plan(batch).run(*inputs, **given)
        assert_same(engine.plan.run(*inputs, **given), expected)


@pytest.mark.parametrize("capacity", [None, CAPACITY])
@pytest.mark.parametrize("query_lens", [[1, 1], [40, 2]])
@pytest.mark.parametrize("adapter", ["flashinfer", "trtllm"])
def test_scales_are_read_at_each_run_and_unused_slots_never(make, adapter, query_lens, capacity):
    backend = make(adapter, kv_dtype=FP8, matmul_dtype=FP8, return_lse=True)
    batch, cache = cached_batch(backend, query_lens, [70, 5])
    cache.value[batch.block_tables[1][0], 5:] = math.nan
    plan, inputs = backend.plan(batch, capacity), random_inputs(backend, *[(sum(query_lens),)] * 2)
    for factors in ([1.0, 1.0], [2.0, 0.5]):
        cache.key_scale.mul_(torch.tensor(factors)), cache.value_scale.mul_(factors[0])
        expected = reference_for(backend).plan(batch).run(*inputs[:3], copy_of(cache))
        for got, wanted in zip(plan.run(*inputs[:3], cache), expected, strict=True):
            assert (got - wanted).norm() < FP8_MATMUL_ERROR / 3 * wanted.norm()


@pytest.mark.parametrize(
    ("adapter", "fields", "cause"),
    [
        ("flash-2", ALIBI | {"return_lse": True}, "ALiBi only without return_lse"),
        ("vllm-2", ALIBI | {"has_sinks": True}, "ALiBi only without return_lse and sinks"),
        ("flash-2", ALIBI | {"layout": "dense", "requires_grad": True}, "without gradients"),
        ("flash-3", {"chunk": 32, "layout": "dense", "requires_grad": True}, "without gradients"),
        ("flash-3", {"chunk": 40}, "whole blocks"),
        ("flash-3", {"chunk": 32, "window": 9}, "without a window"),
        ("flash-3", ALIBI, "does not support ALiBi"),
        ("vllm-3", {"chunk": 32}, "does not support chunked"),
        ("flashinfer", ALIBI, "does not support ALiBi"),
        ("flashinfer", {"kv_dtype": FP8, "dtype": torch.float16}, "fp8 cache"),
        ("flashinfer", {"kv_dtype": torch.int8}, "int8 cache"),
        ("trtllm", {"kv_dtype": FP8}, "fp8 cache"),
    ],
    ids=str,
)
def test_what_would_compute_something_else_is_refused(make, adapter, fields, cause):
    with pytest.raises(accel.UnsupportedError, match=cause):
        make(adapter, **fields)

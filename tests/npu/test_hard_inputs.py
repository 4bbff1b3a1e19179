"""Inputs that have broken attention on other platforms."""

import copy
import pickle

import pytest
import torch

from tests.backends.helpers import (
    assert_identical,
    cached_batch,
    caller,
    expected_for,
    inputs_for,
)
from tests.backends.test_capacity import MIXED
from tests.npu.machines import backend_on
from tests.support import assert_same, check_paged, random_inputs, reference_for

NAMES = "ASCEND_FIA", "ASCEND_ATB", "ASCEND_FUSION", "TORCH_SDPA"
each_backend = pytest.mark.parametrize("name", NAMES)


@each_backend
def test_scores_past_the_range_of_float16(npu, name):
    backend = backend_on(npu, name, dtype=torch.float16)
    q, k, v, _ = inputs_for(backend, [200], [300])
    q, k = q.sign() * 10_000, k.sign() * 10_000
    assert caller(backend, [200], [300])(q, k, v).isfinite().all()


@pytest.mark.parametrize("name", ["ASCEND_FUSION", "TORCH_SDPA"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_float_mask_row_far_from_zero_keeps_its_gradient(npu, name, dtype):
    backend = backend_on(
        npu, name, "dense", "encoder", has_mask=True, requires_grad=True, dtype=dtype
    )
    inputs = [x.requires_grad_() for x in random_inputs(backend, (1, 64), (1, 64))[:3]]
    mask = torch.zeros(64, 64, device=backend.device)
    mask[5] = -1e9
    actual, expected = (
        torch.autograd.grad(each.run(*inputs, mask).sum(), inputs)
        for each in (backend, reference_for(backend))
    )
    assert_same(actual, expected)


@each_backend
def test_autocast_changes_no_padded_plan(npu, name):
    backend = backend_on(npu, name, dtype=torch.float16)
    batch, cache = cached_batch(backend, [5, 1], [140, 9])
    plan, inputs = backend.plan(batch, MIXED), inputs_for(backend, [6], [6])[:3]
    with torch.autocast(backend.device.type, torch.bfloat16):
        out = plan.run(*inputs, cache)
    assert_identical(out, plan.run(*inputs, cache))


def test_autocast_changes_no_float_mask(npu):
    backend = backend_on(npu, "ASCEND_FUSION", "dense", has_mask=True, dtype=torch.float16)
    inputs = *random_inputs(backend, (2, 5), (2, 9))[:3], torch.randn(9, device=backend.device)
    with torch.autocast(backend.device.type, torch.bfloat16):
        out = backend.run(*inputs)
    assert_identical(out, backend.run(*inputs))


@pytest.mark.parametrize("name", [None, *NAMES])
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"]
)
def test_a_copy_of_a_plan_or_a_backend_is_its_own(npu, name, duplicate):
    backend = duplicate(backend_on(npu, name))
    batch, cache = cached_batch(backend, [5, 1], [140, 9])
    plan, inputs = backend.plan(batch, MIXED), (*inputs_for(backend, [6], [6])[:3], cache)
    twin = duplicate(plan)
    plan.update(cached_batch(backend, [2], [3])[0])
    assert_same(twin.run(*inputs), expected_for(backend, batch, *inputs))


@pytest.mark.parametrize("name", ["ASCEND_FIA", "ASCEND_FUSION", "TORCH_SDPA"])
def test_a_huge_stride_on_an_axis_of_one(npu, name):
    backend = backend_on(npu, name, "dense")
    inputs = random_inputs(backend, (1, 5), (1, 9))[:3]
    strided = [x.as_strided(x.shape, (2**40 + 8, *x.stride()[1:])) for x in inputs]
    assert_identical(backend.run(*strided), backend.run(*inputs))


def test_more_heads_than_any_operator_takes(npu):
    backend = backend_on(npu, None, num_heads=132_000, num_kv_heads=1, head_size=8)
    assert backend.name == "TORCH_SDPA"
    check_paged(backend, [1], [3])

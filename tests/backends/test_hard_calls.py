"""Calls at the edges of what torch allows, which have all gone wrong once."""

import copy
import gc
import pickle

import pytest
import torch
from torch.nn.attention.bias import causal_upper_left

import accel
from tests.backends.helpers import cached_batch, caller, each_layout, expected_for, inputs_for
from tests.support import assert_same, random_inputs, reference_for


@each_layout
def test_autocast_of_the_other_half_type_changes_nothing(make, layout):
    backend = make(layout, dtype=torch.float16, head_size=64)
    q, k, v, _ = inputs_for(backend, [3], [3])
    room = accel.Capacity(sequences=2, tokens=8, max_query_len=4, max_kv_len=20)
    if layout == "dense":
        run = caller(backend, [3], [3])
    else:
        packed = accel.Batch(query_lens=[3]), None
        batch, cache = cached_batch(backend, [3], [20]) if layout == "paged" else packed
        plan = backend.plan(batch, room)
        run = lambda *tensors: plan.run(*tensors, cache)  # noqa: E731
    with torch.autocast(backend.device.type, torch.bfloat16):
        actual = run(q, k, v)
        assert torch.is_autocast_enabled(backend.device.type)
    assert torch.equal(actual, run(q, k, v))


@pytest.mark.parametrize("bias", [-1e4, -1e9, 1e9])
@pytest.mark.parametrize("return_lse", [False, True])
def test_gradients_under_a_row_whose_mask_is_far_from_zero(make, bias, return_lse):
    backend = make("dense", "encoder", has_mask=True, requires_grad=True, return_lse=return_lse)
    mask = torch.zeros(64, 64, device=backend.device)
    mask[5] = bias
    leaves = [x.requires_grad_() for x in random_inputs(backend, (1, 64), (1, 64))[:3]]
    results = (each.run(*leaves, mask) for each in (backend, reference_for(backend)))
    outs = [result[0] if return_lse else result for result in results]
    ours, wanted = (torch.autograd.grad(out.sum(), leaves) for out in outs)
    assert ours[2][0, :, 0, 0].float().sum().item() == pytest.approx(64, rel=0.01)
    assert_same(outs[0], outs[1])
    assert_same(ours[2], wanted[2])


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_a_copy_of_a_plan_outlives_the_original(make, duplicate):
    backend = make("paged")
    batch, cache = cached_batch(backend, [2, 1], [20, 9], new_kv_lens=[0, 0])
    q, _, _, _ = inputs_for(backend, [2, 1], [])
    original = backend.plan(batch)
    original.run(q, None, None, cache)
    plan, cache = duplicate(original), duplicate(cache)
    del original
    gc.collect()
    other = backend.plan(cached_batch(backend, [1, 2], [3, 3], new_kv_lens=[0, 0])[0])
    assert int(other._handle) != int(plan._handle)
    assert_same(plan.run(q, None, None, cache), expected_for(backend, batch, q, None, None, cache))


def test_a_module_that_holds_a_backend_pickles(make):
    module = torch.nn.Module()
    module.backend = make("dense")
    inputs = random_inputs(module.backend, (1, 5), (1, 9))[:3]
    expected = module.backend.run(*inputs)
    assert torch.equal(pickle.loads(pickle.dumps(module)).backend.run(*inputs), expected)


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, like):
        return torch.Tensor._make_wrapper_subclass(
            cls, like.shape, dtype=like.dtype, device=like.device
        )

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise AssertionError("it must be refused before any operator sees it")


def test_a_tensor_whose_values_are_not_in_its_memory_is_refused(make):
    backend = make("dense", has_mask=True)
    q, k, v, _ = random_inputs(backend, (1, 2), (1, 5))
    mask = torch.ones(2, 5, dtype=torch.bool, device=backend.device)
    assert_same(backend.run(torch.nn.Parameter(q, False), k, v, mask), backend.run(q, k, v, mask))
    for name, inputs in {
        "mask is a CausalBias": (q, k, v, causal_upper_left(2, 5)),
        "mask is a Wrapper": (q, k, v, Wrapper(mask)),
        "k is a Wrapper": (q, Wrapper(k), v, mask),
    }.items():
        with pytest.raises(accel.InvalidInputError, match=name):
            backend.run(*inputs)

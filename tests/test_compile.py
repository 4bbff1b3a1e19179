"""`torch.compile` with `fullgraph=True`."""

import copy
import gc
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import accel
from accel import compiled
from accel.attn import traced
from tests.support import assert_same, make_spec, random_cache, random_inputs


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def platform(request):
    torch.compiler.reset()
    return accel.get_platform(request.param)


def dense_inputs(device, tokens, grad=False):
    shapes = [(2, tokens, 4, 64), (2, tokens, 2, 64), (2, tokens, 2, 64), (tokens, tokens), (4,)]
    return [torch.randn(shape, device=device, requires_grad=grad) for shape in shapes]


def test_attention_compiles_once_for_all_lengths(platform):
    def layer(q, k, v, mask, sinks):
        options = {"causal": True, "window": 4, "softcap": 2.0, "return_lse": True}
        return accel.attention(q + 1, k, v, mask=mask, sinks=sinks, **options)

    counter = CompileCounterWithBackend("aot_eager")
    fast = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (9, 17, 30):
        inputs = dense_inputs(platform.get_torch_device(), tokens, grad=True)
        results = [run(*inputs) for run in (fast, layer)]
        assert_same(*results)
        assert_same(
            *(torch.autograd.grad(out.sin().sum() + lse.sum(), inputs) for out, lse in results)
        )
    assert counter.frame_count == 1


def test_gradients_equal_torchs(platform):
    inputs = [x.transpose(1, 2) for x in dense_inputs(platform.get_torch_device(), 9, True)[:3]]
    ours = torch.compile(accel.scaled_dot_product_attention, backend="aot_eager", fullgraph=True)
    outs = [
        f(*inputs, is_causal=True, enable_gqa=True) for f in (ours, F.scaled_dot_product_attention)
    ]
    assert_same(*(torch.autograd.grad(out.sin().sum(), inputs) for out in outs))


def test_a_plan_compiles_once_for_all_plans_and_writes_the_cache(platform):
    backend = platform.get_attn_backend(make_spec("paged"))
    cache = random_cache(backend, 5)
    twin = accel.KVCache(cache.key.clone(), cache.value.clone())

    def layer(plan, q, k, v, cache):
        return plan.run(q * 2, k, v, cache) + plan.run(q, None, None, cache)

    counter = CompileCounterWithBackend("aot_eager")
    fast = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for queries in (6, 8, 12):
        batch = accel.Batch(query_lens=[queries, 1], kv_lens=[20, 9], block_tables=[[0, 1], [3]])
        inputs = backend.plan(batch), *random_inputs(backend, (queries + 1,), (queries + 1,))[:3]
        assert_same(fast(*inputs, cache), layer(*inputs, twin))
        assert torch.equal(cache.key, twin.key) and torch.equal(cache.value, twin.value)
    assert counter.frame_count == 1


@pytest.mark.parametrize("return_lse", [False, True])
def test_opcheck(return_lse):
    options = None, None, None, True, None, None, None, return_lse, None, 2, None, False, None, None
    torch.library.opcheck(compiled.attention, (*dense_inputs("cpu", 5, grad=True), *options))
    backend = accel.get_platform("cpu").get_attn_backend(make_spec("paged", return_lse=return_lse))
    plan = backend.plan(accel.Batch(query_lens=[3], kv_lens=[9], block_tables=[[1]]))
    cache, (q, k, v, _) = random_cache(backend, 2), random_inputs(backend, (3,), (3,))
    arguments = (
        q,
        k,
        v,
        *[None] * 5,
        cache.key,
        cache.value,
        None,
        None,
        plan._handle,
        64,
        return_lse,
    )
    torch.library.opcheck(traced.plan_op, arguments)


def test_a_dense_backend_compiles_with_gradients_and_outlives_its_owner(platform):
    spec = make_spec("dense", has_mask=True, has_sinks=True, requires_grad=True)
    backends = [platform.get_attn_backend(spec), platform.get_attn_backend(replace(spec, scale=1))]

    def layer(backend, q, k, v, mask, sinks):
        return backend.run(q, k, v, mask, sinks=sinks)

    fast = torch.compile(layer, backend="aot_eager", fullgraph=True)
    inputs = dense_inputs(platform.get_torch_device(), 9, grad=True)
    results = [[run(backend, *inputs) for run in (fast, layer)] for backend in backends]
    del backends
    gc.collect()
    for pair in results:
        assert_same(*pair)
        assert_same(*(torch.autograd.grad(out.sin().sum(), inputs) for out in pair))


def test_a_copied_plan_and_its_indices_compile(platform):
    backend = platform.get_attn_backend(make_spec("paged"))
    cache, q = random_cache(backend, 5), random_inputs(backend, (3,), (0,))[0]

    def layer(plan):
        return plan.run(q, None, None, cache), plan.positions, plan.slots

    fast = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for keys in (20, 30):
        batch = accel.Batch(query_lens=[2, 1], kv_lens=[keys, 9], block_tables=[[0, 1], [3]])
        plan = copy.deepcopy(backend.plan(batch))
        other = backend.plan(accel.Batch(query_lens=[3], kv_lens=[3], block_tables=[[4]]))
        assert_same(fast(plan), layer(plan))
        assert fast(plan)[1].tolist() == [keys - 2, keys - 1, 8] != other.positions.tolist()

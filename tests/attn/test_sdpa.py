"""The backend that must serve every spec, with and without the CPU's fused kernel."""

import math
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import accel
from accel.attn.backends.sdpa import SdpaBackend, dense
from accel.cpu import sdpa
from tests.support import (
    assert_same,
    check_dense,
    check_packed,
    check_paged,
    make_spec,
    random_cache,
    random_inputs,
    reference_for,
)


@pytest.fixture(params=[SdpaBackend, sdpa.CpuSdpaBackend])
def make(request):
    machine = accel.get_platform("cpu").get_machine()
    return lambda *args, **fields: request.param(
        make_spec(*args, **fields), torch.device("cpu"), machine
    )


@pytest.fixture(params=["whole", "in_chunks"])
def chunks(request, monkeypatch):
    """Small inputs take the paths of long ones."""
    if request.param == "in_chunks":
        for module in (dense, sdpa):
            monkeypatch.setattr(module, "CHUNK_ELEMENTS", 64)
            monkeypatch.setattr(module, "SKIPPING_CHUNK_ROWS", 8)
        monkeypatch.setattr(dense, "MIN_CHUNK_ROWS", 3)
        monkeypatch.setattr(sdpa, "SMALL_MASK", 0)


def random_fields(pick, dtypes=(torch.float32, torch.float64, torch.bfloat16, torch.float16)):
    attn_type = pick(list(accel.AttentionType))
    return {
        "attn_type": attn_type,
        "dtype": pick(dtypes),
        "num_heads": 6,
        "num_kv_heads": pick([1, 2, 6]),
        "head_size": pick([1, 8, 19]),
        "value_head_size": pick([None, None, 11]),
        "scale": pick([None] * 6 + [0, -0.3]),
        "window": None if attn_type == "encoder_decoder" else pick([None] * 3 + [1, 6, 2**70]),
        "softcap": pick([None] * 4 + [2.0]),
        "has_sinks": pick([False, False, True]),
        "return_lse": pick([False, False, True]),
    }


def random_mask(pick, dtype, *full):
    bias = torch.randn([pick([1, size]) for size in full][pick([0, 0, 2, 4]) :])
    bias = bias.to(pick([dtype, dtype, torch.float32, torch.float64, torch.float16]))
    hidden = bias < pick([-0.5, 1])
    return pick([None, ~hidden, ~hidden, bias.masked_fill(hidden, -math.inf)])


def test_random_dense_calls(make, chunks):
    pick = random.Random(0).choice
    for _ in range(250):
        backend = make("dense", has_mask=True, **random_fields(pick))
        batch, queries, keys = pick([1, 2]), pick([1, 1, 5, 21]), pick([1, 5, 21, 40])
        mask = random_mask(pick, backend.spec.dtype, batch, 6, queries, keys)
        check_dense(backend, batch, queries, keys, mask)


def test_random_ragged_batches(make, chunks):
    pick = random.Random(1).choice
    for _ in range(80):
        fields, count = random_fields(pick), pick([1, 3, 6])
        query_lens = [pick([0, 1, 1, 1, 3, 20]) for _ in range(count)]
        kv_lens = [pick([0, 1, 3, 20, 23, 90]) for _ in range(count)]
        check_packed(make("packed", **fields), query_lens, kv_lens)
        check_paged(make("paged", block_size=pick([1, 4, 16]), **fields), query_lens, kv_lens)


def test_random_gradients(make, chunks):
    pick = random.Random(2).choice
    for _ in range(60):
        fields = random_fields(pick, [torch.float64])
        backend = make("dense", has_mask=True, requires_grad=True, **fields)
        queries, keys = pick([1, 5, 13]), pick([0, 5, 13])
        q, k, v, sinks = random_inputs(backend, (2, queries), (2, keys))
        mask = random_mask(pick, torch.float64, 2, 6, queries, keys)
        learned = [x for x in (mask, sinks) if x is not None and x.is_floating_point()]
        leaves = [x.requires_grad_() for x in (q, k, v, *learned[pick([0, 1]) :])]
        found = []
        for each in (backend, reference_for(backend)):
            result = each.run(q, k, v, mask, sinks=sinks)
            out, lse = result if backend.spec.return_lse else (result, torch.zeros(1))
            loss = out.sin().sum() + lse[lse.isfinite()].sum()
            found.append(torch.autograd.grad(loss, leaves))
        torch.testing.assert_close(*found)


def test_out_cannot_carry_gradients(make):
    backend = make("dense", requires_grad=True)
    q, k, v, _ = random_inputs(backend, (1, 2), (1, 2))
    with pytest.raises(accel.InvalidInputError, match="out="):
        backend.run(q.requires_grad_(), k, v, out=torch.empty_like(q))


def test_autocast_is_no_hidden_downcast(make):
    with torch.autocast("cpu", torch.bfloat16):
        check_dense(make("dense"), 1, 9, 9)
        check_dense(make("dense", has_mask=True), 1, 4, 9, torch.randn(4, 9))
        check_dense(make("dense", softcap=2.0), 1, 4, 9)
        check_paged(make("paged"), [1, 1, 4], [30, 33, 9])


def test_the_default_device_is_not_used(make):
    backend = make("paged")
    inputs = (*random_inputs(backend, (4,), (4,))[:3], random_cache(backend, 3))
    batch = accel.Batch(query_lens=[1, 1, 2], kv_lens=[9, 7, 5], block_tables=[[0], [1], [2]])
    expected = reference_for(backend).plan(batch).run(*inputs)
    with torch.device("meta"):
        out = backend.plan(batch).run(*inputs)
    assert_same(out, expected)


class LargestTensor(TorchDispatchMode):
    nbytes = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for x in result if isinstance(result, tuple) else [result]:
            if isinstance(x, torch.Tensor) and x.layout is torch.strided:
                self.nbytes = max(self.nbytes, x.untyped_storage().nbytes())
        return result


@pytest.mark.parametrize("options", [{}, {"softcap": 5.0}, {"window": 300}], ids=str)
@pytest.mark.parametrize("mask", [None, torch.bool, torch.float16])
def test_no_tensor_grows_with_the_square_of_the_length(make, monkeypatch, options, mask):
    for module in (dense, sdpa):
        monkeypatch.setattr(module, "CHUNK_ELEMENTS", 2**16)
    tokens = 2048
    backend = make("dense", num_heads=1, num_kv_heads=1, head_size=4, has_mask=True, **options)
    q, k, v, _ = random_inputs(backend, (1, tokens - 1), (1, tokens))
    mask = mask and torch.ones(tokens, dtype=mask).expand(tokens - 1, tokens)
    with LargestTensor() as largest:
        backend.run(q, k, v, mask)
    assert 0 < largest.nbytes <= tokens**2 // 4  # a whole boolean mask is four times that

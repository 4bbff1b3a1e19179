"""Each provider against the operators' formulas, worked out in float64."""

import os
import subprocess
import sys

import pytest
import torch

import accel
from accel import ops
from accel_cuda.ops import one_row_linear
from tests.support import assert_same

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
PLACES = [("cpu", None), pytest.param(("cuda", ["triton"]), marks=pytest.mark.gpu)]


@pytest.fixture(params=PLACES, ids=lambda place: place[0])
def place(request, monkeypatch):
    """The device, and the providers to use there."""
    if IS_INTERPRETED:
        providers = {"triton": "accel_cuda.ops"}
        monkeypatch.setattr(type(accel.get_platform("cpu")), "op_providers", providers)
        return "cpu", ["triton"]
    return request.param


@pytest.fixture(params=[torch.float32, torch.float16])
def randn(request, place):
    return lambda *shape: torch.randn(shape, device=place[0]).to(request.param)


def norm(x, weight):
    return (x.double() / (x.double().square().mean(-1, keepdim=True) + 0.5).sqrt() * weight).to(x)


@pytest.mark.parametrize("shape", [(3, 64), (2, 3, 100), (7,)])
def test_norms(randn, place, shape):
    x, residual, weight = randn(*shape, 2)[..., 0], randn(*shape), randn(shape[-1])
    before = x.clone(), residual.clone()
    assert_same(ops.rms_norm(x, weight, 0.5, providers=place[1]), norm(x, weight))
    fused = ops.fused_add_rms_norm(x, residual, weight, 0.5, providers=place[1])
    assert_same(fused, (norm(x + residual, weight), x + residual))
    assert torch.equal(x, before[0]) and torch.equal(residual, before[1])


@pytest.mark.parametrize(("heads", "size", "width"), [(4, 16, 16), (9, 120, 48)])
def test_rotary_embedding_is_a_complex_product(randn, place, heads, size, width):
    q, k = randn(5, heads + 2, size).split([heads, 2], 1)
    angles = randn(5, width // 2)
    cos, sin = (x.repeat(1, 2) for x in (angles.cos(), angles.sin()))

    def turned(x):
        pairs = torch.complex(*x[..., :width].double().chunk(2, -1))
        pairs = pairs * torch.complex(angles.cos().double(), angles.sin().double())[:, None]
        return torch.cat([pairs.real, pairs.imag, x[..., width:]], -1).to(x)

    assert_same(ops.rotary_embedding(q, k, cos, sin, providers=place[1]), (turned(q), turned(k)))


@pytest.mark.parametrize("size", [3, 1500])
def test_silu_and_mul(randn, place, size):
    x = randn(2, 3, 2 * size)
    gate, up = x.double().chunk(2, -1)
    assert_same(ops.silu_and_mul(x, providers=place[1]), (gate / (1 + (-gate).exp()) * up).to(x))


@pytest.mark.parametrize(("outputs", "size"), [(5, 3), (70, 576), (16, 2048), (3, 8192), (9, 9000)])
def test_the_cuda_workers_product_of_one_row(randn, place, outputs, size):
    if not place[1]:
        pytest.skip("needs a GPU or the interpreter")
    x, weight = randn(1, 1, size), randn(outputs, size) / size**0.5
    bias, residual = randn(outputs), randn(1, 1, outputs)
    product = x.double() @ weight.double().T
    assert_same(one_row_linear(x, weight, None, None), product.to(x))
    assert_same(one_row_linear(x, weight, bias, residual), (product + bias + residual).to(x))
    assert one_row_linear(randn(2, size), weight, None, None) is None
    assert one_row_linear(x, weight.T.contiguous().T, None, None) is None


def test_gradients_and_empty_inputs_go_to_plain_torch(place):
    x = torch.ones(1, 2, device=place[0], requires_grad=True)
    ops.silu_and_mul(x).sum().backward()
    assert x.grad[0].tolist() == pytest.approx([0.92767, 0.73106], abs=1e-4)
    assert ops.silu_and_mul(x.detach()[:0]).shape == (0, 1)
    if place[1]:
        with pytest.raises(accel.UnsupportedError, match="native"):
            ops.silu_and_mul(x, providers=place[1])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: ops.rms_norm(x, x[0, :3]), "weight"),
        (lambda x: ops.rms_norm(x, x[0].half()), "weight"),
        (lambda x: ops.rms_norm(x, x[0], -1), "eps"),
        (lambda x: ops.rms_norm(x.int(), x[0]), "int32"),
        (lambda x: ops.fused_add_rms_norm(x, x[0], x[0]), "residual"),
        (lambda x: ops.silu_and_mul(x[:, :3]), "even"),
        (lambda x: ops.rotary_embedding(x[None], x[None], x, x), "cos"),
        (lambda x: ops.silu_and_mul(x, providers=["fastest"]), "fastest"),
        (lambda x: ops.silu_and_mul(x, providers="native"), "list"),
    ],
)
def test_bad_input(call, cause):
    with pytest.raises(accel.InvalidInputError, match=cause):
        call(torch.ones(2, 4))


@pytest.mark.skipif(IS_INTERPRETED, reason="this is the child")
def test_the_triton_kernels_under_the_interpreter():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-m", "not gpu"]
    environment = {**os.environ, "TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout

"""Masks of every shape that broadcasts, and gradients: what only dense attention has."""

import math

import pytest
import torch

from tests.backends.helpers import each_kind
from tests.support import assert_same, check_dense, random_inputs, reference_for

BATCH, KEYS = 2, 203
# Each letter is an axis at its full size.
SHAPES = ["k", "b11k", "qk", "b1qk", "1hqk", "bh1k", "bhqk", "b1q1"]


def random_mask(backend, axes, queries, dtype):
    sizes = {"b": BATCH, "h": backend.spec.num_heads, "q": queries, "k": KEYS, "1": 1}
    bias = torch.randn([sizes[axis] for axis in axes], device=backend.device)
    return bias > -0.3 if dtype is torch.bool else bias.masked_fill(bias < -1, -math.inf).to(dtype)


@each_kind("encoder", "decoder")
@pytest.mark.parametrize("axes", SHAPES)
@pytest.mark.parametrize("form", ["bool", "float"])
def test_masks_broadcast(make, kind, axes, form):
    backend = make("dense", has_mask=True, **kind)
    dtype = torch.bool if form == "bool" else backend.spec.dtype
    for queries in (1, 37):
        check_dense(backend, BATCH, queries, KEYS, random_mask(backend, axes, queries, dtype))


@pytest.mark.parametrize("axes", ["b11k", "bhqk"])
def test_a_mask_combines_with_every_other_option(make, axes):
    backend = make("dense", has_mask=True, window=70, softcap=1.5, has_sinks=True, return_lse=True)
    check_dense(backend, BATCH, 150, KEYS, random_mask(backend, axes, 150, torch.bool))


def test_a_float32_mask_keeps_its_precision(make):
    backend = make("dense", "encoder", has_mask=True, dtype=torch.bfloat16)
    mask = random_mask(backend, "b1qk", 37, torch.float32) + 1000  # bf16 would round to fours
    check_dense(backend, BATCH, 37, KEYS, mask)


@each_kind("encoder", "decoder")
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_that_covers_whole_tiles_or_sequences(make, kind, side):
    backend = make("dense", has_mask=True, **kind)
    lengths = torch.tensor([300, 129, 1, 0], device=backend.device).view(-1, 1, 1, 1)
    mask = torch.arange(300, device=backend.device) < lengths
    for queries in (1, 300):
        check_dense(backend, 4, queries, 300, mask.flip(-1) if side == "left" else mask)


def test_the_lowest_float_is_added_like_any_other(make):
    """Model libraries pad with it. A row that holds nothing else attends evenly."""
    backend = make("dense", "encoder", has_mask=True)
    dtype = backend.spec.dtype
    allowed = random_mask(backend, "b1qk", 37, torch.bool)
    allowed[:, :, 5] = False
    mask = torch.zeros_like(allowed, dtype=dtype).masked_fill(~allowed, torch.finfo(dtype).min)
    check_dense(backend, BATCH, 37, KEYS, mask)


@pytest.mark.parametrize("form", ["bool", "float"])
def test_a_masks_strides_do_not_matter(make, form):
    backend = make("dense", "encoder", has_mask=True)
    dtype = torch.bool if form == "bool" else backend.spec.dtype
    for mask in (
        random_mask(backend, "b1kq", 37, dtype).mT,
        random_mask(backend, "b11k", 37, dtype).expand(BATCH, 4, 37, KEYS),
        random_mask(backend, "b1qk", 38, dtype)[:, :, 1:],
        random_mask(backend, "k11b", 37, dtype).transpose(0, 3),
    ):
        check_dense(backend, BATCH, 37, KEYS, mask)


def test_a_declared_mask_may_be_left_out(make):
    check_dense(make("dense", "encoder", has_mask=True), BATCH, 37, KEYS)


@each_kind("decoder", "encoder", "everything")
@pytest.mark.parametrize(("queries", "keys"), [(40, 40), (9, 100), (12, 7), (1, 30)])
def test_gradients(make, kind, queries, keys):
    backend = make("dense", requires_grad=True, **kind)
    q, k, v, sinks = random_inputs(backend, (2, queries), (2, keys))
    leaves = [x.requires_grad_() for x in (q, k, v, sinks) if x is not None]
    weights = torch.randn_like(q) / 4

    def gradients(each):
        result = each.run(q, k, v, sinks=sinks)
        out, lse = result if isinstance(result, tuple) else (result, torch.zeros(()))
        found = torch.autograd.grad((out * weights).sum() + lse.sum() / 4, leaves)
        return tuple(x.to(q.dtype) for x in found)

    assert_same(gradients(backend), gradients(reference_for(backend)))


def test_a_learned_bias_gets_its_gradient(make):
    backend = make("dense", "encoder", has_mask=True, requires_grad=True)
    q, k, v, _ = random_inputs(backend, (BATCH, 9), (BATCH, KEYS))
    bias, weights = random_mask(backend, "1hqk", 9, q.dtype).requires_grad_(), torch.randn_like(q)
    actual, expected = (
        torch.autograd.grad((each.run(q, k, v, bias) * weights).sum(), bias)
        for each in (backend, reference_for(backend))
    )
    assert_same(actual, expected)

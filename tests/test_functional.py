"""accel.attention: the spec is read off the arguments."""

import math

import pytest
import torch
import torch.nn.functional as F

import accel
from accel import dense, functional
from accel.attn.backends.reference import ReferenceBackend
from tests.support import assert_same, make_spec


@pytest.fixture
def inputs():
    return torch.randn(2, 5, 4, 8), torch.randn(2, 9, 2, 8), torch.randn(2, 9, 2, 6)


def test_by_default_it_is_torchs_bidirectional_attention(inputs):
    expected = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in inputs), enable_gqa=True)
    assert_same(accel.attention(*inputs), expected.transpose(1, 2))


def test_each_option_reaches_the_spec(inputs):
    mask, sinks = torch.rand(5, 9) > 0.3, torch.randn(4)
    for options, fields in (
        ({}, {}),
        ({"causal": True}, {"attn_type": "decoder"}),
        *(({name: 2}, {name: 2}) for name in ("scale", "window", "softcap")),
        ({"scale": 0}, {"scale": 0}),
        ({"return_lse": True}, {"return_lse": True}),
        ({"mask": mask}, {"has_mask": True}),
        ({"mask": ~mask}, {"has_mask": True}),
        ({"sinks": sinks}, {"has_sinks": True}),
    ):
        spec = make_spec(
            "dense", **{"attn_type": "encoder"} | fields, head_size=8, value_head_size=6
        )
        reference = accel.get_platform("cpu").get_attn_backend(spec, "REFERENCE")
        expected = reference.run(*inputs, options.get("mask"), sinks=options.get("sinks"))
        assert_same(accel.attention(*inputs, **options), expected)


def test_gradients_follow_the_tensors_and_the_mode(inputs):
    q, k, v = (x[:1, :3].double() for x in inputs)
    assert not accel.attention(q, k, v, causal=True).requires_grad
    with torch.no_grad():
        assert not accel.attention(q.requires_grad_(), k, v, causal=True).requires_grad
    leaves = q, k.requires_grad_(), v.requires_grad_()
    assert torch.autograd.gradcheck(
        lambda *x: accel.attention(*x, causal=True), leaves, fast_mode=True
    )


def test_the_backend_comes_from_the_argument_or_the_variable_as_it_is_now(inputs, monkeypatch):
    def is_reference(**options):
        # Scores of 2 ** 30 plus a little: float32 loses the little, and float64 keeps it.
        q, k = torch.ones(1, 1, 1, 2), torch.tensor([[2.0**30, 0], [2**30, 40]]).view(1, 2, 1, 2)
        return accel.attention(q, k, k, scale=1, **options)[0, 0, 0, 1] > 30

    assert not is_reference() and is_reference(backend="reference")
    monkeypatch.setenv("ACCEL_ATTENTION_BACKEND", "REFERENCE")
    assert is_reference() and is_reference(backend="") and not is_reference(backend="torch-sdpa")
    chosen = functional.backend_for(*inputs, None, None, False, None, None, None, False, None)
    assert isinstance(chosen, ReferenceBackend)
    monkeypatch.delenv("ACCEL_ATTENTION_BACKEND")
    assert not is_reference()
    with pytest.raises(accel.UnsupportedError, match="FLASHINFER_ATTN"):
        accel.attention(*inputs, backend="flashinfer")


@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        ("causal", True, 1),
        ("causal", False, None),
        ("window", 1, True),
        ("window", 2, 2.0),
        ("window", 2, [2, 0]),
        ("scale", 1, True),
        ("scale", 1, math.inf),
        ("softcap", None, 0.0),
        ("return_lse", False, 0),
        ("backend", None, "fastest"),
        ("mask", torch.ones(9), [1.0] * 9),
        ("mask", torch.ones(9), torch.ones(9, dtype=torch.int64)),
        ("mask", torch.ones(9), torch.ones(2, 9)),
        ("sinks", torch.ones(4), 1.0),
        ("sinks", torch.ones(4), torch.ones(2)),
    ],
)
def test_a_bad_option_is_named_even_after_a_good_one(inputs, name, good, bad):
    accel.attention(*inputs, **{name: good})
    with pytest.raises(accel.InvalidInputError, match=name):
        accel.attention(*inputs, **{name: bad})


@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("index", range(3), ids="qkv")
@pytest.mark.parametrize(
    "fault",
    [
        lambda x: None,
        lambda x: x.numpy(),
        lambda x: x[0],
        lambda x: x[:1],
        lambda x: x[..., :0],
        lambda x: x.half(),
        lambda x: x.long(),
        lambda x: x.to("meta"),
        lambda x: x.to_sparse(),
        lambda x: torch.nested.nested_tensor(list(x)),
        lambda x: x[:, :, :1].expand(-1, -1, 3, -1),
    ],
)
def test_a_bad_tensor_is_refused_even_after_a_good_one(inputs, index, fault):
    accel.attention(*inputs)
    with pytest.raises(accel.InvalidInputError):
        accel.attention(*(fault(x) if i == index else x for i, x in enumerate(inputs)))


def test_what_it_remembers_of_growing_lengths_is_bounded(monkeypatch):
    monkeypatch.setattr(dense, "REMEMBERED_CALLS", 4)
    ramp = torch.arange(20.0).view(1, -1, 1, 1)
    for keys in range(1, 20):
        out = accel.attention(ramp[:, :1], ramp[:, :keys], ramp[:, :keys], scale=0.75)
        assert out.item() == pytest.approx((keys - 1) / 2)
    assert (
        0
        < len(
            dense.layers_for(
                False, 0.75, None, None, False, None, None, None, False, None, None
            )._calls
        )
        <= 4
    )

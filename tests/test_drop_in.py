"""`accel.scaled_dot_product_attention` against torch's own arithmetic."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import accel
from tests.support import assert_same


@pytest.mark.parametrize(
    ("query", "key", "value"),
    [
        ((2, 4), (2, 4), (2, 4)),
        ((), (), ()),
        ((3,), (3,), (3,)),
        ((2, 3, 4), (2, 3, 4), (2, 3, 4)),
        ((2, 4), (1, 1), (4,)),
        ((1, 1), (2, 4), (2, 4)),
        ((2, 6), (2, 2), (2, 3)),
    ],
)
@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (2, 7), (7, 2), (1, 3)])
@pytest.mark.parametrize("pattern", ["none", "causal", "bool", "float"])
def test_shapes_and_patterns(query, key, value, queries, keys, pattern):
    inputs = (
        torch.randn(*query, queries, 8),
        torch.randn(*key, keys, 8),
        torch.randn(*value, keys, 6),
    )
    bias = torch.randn(*query[:1], *[1] * len(query[1:]), queries, keys)
    mask = {"bool": bias > -0.5, "float": bias}.get(pattern)
    options = {"is_causal": pattern == "causal", "scale": 0.3, "enable_gqa": query == (2, 6)}
    with sdpa_kernel(SDPBackend.MATH):
        expected = F.scaled_dot_product_attention(*inputs, mask, **options)
    assert_same(accel.scaled_dot_product_attention(*inputs, mask, **options), expected)


def test_a_mask_and_causality_combine():
    ramp, mask = torch.arange(3.0).view(3, 1), torch.tensor([True, False, True])
    out = accel.scaled_dot_product_attention(torch.zeros(4, 1), ramp, ramp, mask, is_causal=True)
    assert out.flatten().tolist() == [0, 0, 1, 1]


def test_autocast():
    x = torch.randn(1, 2, 5, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same(
            accel.scaled_dot_product_attention(x, x, x), F.scaled_dot_product_attention(x, x, x)
        )


def test_refusals():
    q, k = torch.ones(1, 4, 3, 8), torch.ones(1, 2, 3, 8)
    with pytest.raises(accel.UnsupportedError, match="dropout"):
        accel.scaled_dot_product_attention(q, q, q, dropout_p=0.1)
    with pytest.raises(accel.InvalidInputError, match="enable_gqa"):
        accel.scaled_dot_product_attention(q, k, k)
    with pytest.raises(accel.InvalidInputError, match="broadcast"):
        accel.scaled_dot_product_attention(q.expand(2, -1, -1, -1), q.expand(3, -1, -1, -1), q)


@torch.no_grad()
def test_the_override_reaches_torchs_own_layers_and_ends():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 8, batch_first=True).eval()
    x, imported_before = torch.randn(2, 5, 16), F.scaled_dot_product_attention
    with pytest.raises(ZeroDivisionError), accel.override_sdpa() as mode:
        routed = layer(x), imported_before(x, x, value=x)
        1 / 0  # noqa: B018
    assert_same(routed, (layer(x), F.scaled_dot_product_attention(x, x, x)))
    assert mode.calls == 2

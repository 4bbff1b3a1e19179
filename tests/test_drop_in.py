"""`accel.scaled_dot_product_attention` against torch's own arithmetic."""

from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.checkpoint import checkpoint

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


def ramp(queries, keys, *args, **options):
    """Each output is the mean index of the keys that its query saw."""
    values = torch.arange(float(keys)).view(keys, 1)
    with accel.override_sdpa():
        out = F.scaled_dot_product_attention(
            torch.zeros(queries, 1), values, values, *args, **options
        )
    return out.flatten().tolist()


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
def test_causal_biases():
    assert ramp(2, 5, causal_upper_left(2, 5)) == [0, 0.5]
    assert ramp(3, 2, causal_upper_left(3, 2)) == [0, 0.5, 0.5]
    assert ramp(2, 5, causal_lower_right(2, 5)) == pytest.approx([1.5, 2])
    assert ramp(3, 2, causal_lower_right(3, 2)) == [0, 0, 0.5]
    with pytest.raises(accel.InvalidInputError, match="leave is_causal out"):
        ramp(2, 5, causal_upper_left(2, 5), is_causal=True)
    with pytest.raises(accel.InvalidInputError, match="2 queries and 4 keys"):
        ramp(2, 4, causal_lower_right(2, 5))
    with pytest.raises(accel.InvalidInputError, match="the bias itself"):
        ramp(2, 5, causal_upper_left(2, 5)[None])


def test_causality_hides_no_wrong_length():
    q, k, v = torch.ones(3, 8), torch.ones(6, 8), torch.ones(5, 8)
    with pytest.raises(accel.InvalidInputError, match="6 keys, but 5 values"):
        accel.scaled_dot_product_attention(q, k, v, is_causal=True)
    for mask in (torch.ones(3, 5), torch.ones(4, 6)):
        with pytest.raises(accel.InvalidInputError, match="3 queries and 6 keys"):
            accel.scaled_dot_product_attention(q, k, k, mask, is_causal=True)


@pytest.mark.parametrize("order", [(0, 1, 2), (0, 2, 1), (2, 0, 1), (1, 0, 2)])
@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize(
    "form",
    [
        lambda x: (x, x, x),
        lambda x: (x, x[:, :, :3], x[:, :, :3]),
        lambda x: (x, x, x[..., :4]),
        lambda x: (x[..., :4],) * 3,
        lambda x: (x, x[:1], x[:1]),
        lambda x: (x[0],) * 3,
        lambda x: (x[None],) * 3,
    ],
)
def test_the_output_has_torchs_strides(order, is_causal, form):
    inputs = form(torch.empty_permuted((2, 4, 6, 8), (*order, 3)).normal_())
    expected = F.scaled_dot_product_attention(*inputs, is_causal=is_causal)
    actual = accel.scaled_dot_product_attention(*inputs, is_causal=is_causal)
    assert_same(actual, expected)
    assert actual.squeeze().stride() == expected.squeeze().stride()


@pytest.mark.parametrize(
    "shape", [(0, 6, 8), (2, 0, 6, 8), (0, 4, 6, 8), (2, 4, 0, 8), (2, 4, 6, 0), (2, 0, 3, 6, 8)]
)
@pytest.mark.parametrize("is_causal", [False, True])
def test_empty_inputs(shape, is_causal):
    inputs = [torch.ones(shape, requires_grad=True) for _ in "qkv"]
    out = accel.scaled_dot_product_attention(*inputs, is_causal=is_causal)
    assert [x.shape for x in (out, *torch.autograd.grad(out.sum(), inputs))] == [shape] * 4


def test_a_tensor_as_scale():
    x, scale = torch.randn(2, 5, 8), torch.tensor(0.7)
    expected = F.scaled_dot_product_attention(x, x, x, scale=scale)
    assert_same(accel.scaled_dot_product_attention(x, x, x, scale=scale), expected)
    with pytest.raises(accel.InvalidInputError, match="not require grad"):
        accel.scaled_dot_product_attention(x, x, x, scale=scale.requires_grad_())


@pytest.mark.parametrize("backward_inside", [False, True])
@pytest.mark.parametrize("kind", ["plain", "nested", "reentrant", "around"])
def test_checkpoints(kind, backward_inside):
    x = torch.randn(2, 5, 8, requires_grad=True)
    heads = torch.nn.MultiheadAttention(8, 2)

    def layer(x):
        return heads(x, x, F.scaled_dot_product_attention(x, x, x), need_weights=False)[0].sin()

    def two(x):
        if kind == "nested":
            return checkpoint(layer, layer(x), use_reentrant=False)
        with accel.override_sdpa() if kind == "around" else nullcontext():
            x = layer(x)
        return layer(x)

    (expected,) = torch.autograd.grad(layer(layer(x)).sum(), x)
    with nullcontext() if kind == "around" else accel.override_sdpa():
        loss = checkpoint(two, x, use_reentrant=kind == "reentrant").sum()
        if backward_inside:
            loss.backward()
    if not backward_inside:
        loss.backward()
    assert_same(x.grad, expected)


def test_a_compiled_function_is_overridden_and_compiles_once():
    x, heads, graphs = torch.randn(2, 5, 8), torch.nn.MultiheadAttention(4, 2), []

    def layer(x):
        x = x.unflatten(-1, (2, 4)).sum(2)
        return heads(x, x, F.scaled_dot_product_attention(x, x, x), need_weights=False)[0]

    compiled = torch.compile(layer, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    with accel.override_sdpa() as mode:
        results = [compiled(x) for _ in range(3)]
    assert_same(results[-1], layer(x))
    assert (mode.calls, len(graphs)) == (6, 1)

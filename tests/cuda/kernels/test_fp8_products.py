"""The error of Hopper's 8-bit products, against that of rounding each operand to fp8."""

import pytest
import torch

import accel
from accel_cuda.kernels.sm90 import quantize
from tests.cuda.kernels.test_hopper import hopper
from tests.support import random_inputs, reference_for

pytestmark = pytest.mark.gpu
FP8 = torch.float8_e4m3fn


@pytest.fixture(autouse=True)
def any_size_is_quantised(monkeypatch):
    monkeypatch.setattr(quantize, "MIN_ROWS", 0)
    monkeypatch.setattr(quantize, "MIN_KEYS", 1)


def relative_error(actual, expected):
    return float((actual.float() - expected.float()).norm() / expected.float().norm())


def attention(q, k, v, rounded=lambda x: x):
    """Of `[tokens, heads, size]`, with every key seen. Rounded to fp8, it is FlashAttention 3's
    arithmetic with exact sums."""
    q, k, v = (rounded(x.float()).transpose(0, 1) for x in (q, k, v))
    scores = q.reshape(len(k), -1, q.shape[-1]) @ k.mT / q.shape[-1] ** 0.5
    weights = 256 * (scores - scores.amax(-1, keepdim=True)).exp()
    out = rounded(weights) @ v / weights.sum(-1, keepdim=True)
    return out.view(*q.shape[:2], -1).transpose(0, 1)


def to_fp8(x):
    return x.clamp(-448, 448).to(FP8).float()


def run(layout, q, k, v):
    """One sequence whose queries see every key."""
    if layout == "dense":
        return hopper("dense", "encoder", matmul_dtype=FP8).run(q[None], k[None], v[None])[0][0]
    backend = hopper("paged", "encoder_decoder", kv_dtype=FP8, matmul_dtype=FP8, block_size=16)
    cache = accel.KVCache(*(x.to(FP8).unflatten(0, (-1, 16)) for x in (k, v)))
    table = [*range(len(k) // 16)]
    batch = accel.Batch(
        query_lens=[len(q)], kv_lens=[len(k)], block_tables=[table], new_kv_lens=[0]
    )
    return backend.plan(batch).run(q, None, None, cache)[0]


def sample(kind, queries=400, keys=4096):
    q, k, v = (
        torch.randn(n, h, 128, device="cuda") for n, h in ((queries, 8), (keys, 2), (keys, 2))
    )
    if kind == "sharp":
        q *= 4
    if kind in ("key channels", "shared channels", "other channels"):
        k[..., [3, 70]] *= 20
        q /= 2
    if kind in ("query channels", "shared channels", "other channels"):
        q[..., [3, 70] if kind == "shared channels" else [9, 100]] *= 10
    if kind == "offset keys":
        k[..., [3, 70]] += 30
    if kind == "offset values":
        v += 3
    if kind == "flat":
        q /= 4
    if kind == "value channels":
        v[..., [3, 70]] *= 50
    if kind == "rare outliers":
        for x in (q, k, v):
            x += 10 * torch.randn_like(x) * (torch.rand_like(x) < 1e-3)
    return q.bfloat16(), k.bfloat16(), v.bfloat16()


KINDS = (
    *(
        "plain",
        "flat",
        "sharp",
        "key channels",
        "query channels",
        "shared channels",
        "other channels",
    ),
    *("offset keys", "offset values", "value channels", "rare outliers"),
)
each_layout = pytest.mark.parametrize("layout", ["dense", "paged"])


@each_layout
@pytest.mark.parametrize("kind", KINDS)
def test_the_error_is_below_that_of_rounding_to_fp8(layout, kind):
    q, k, v = sample(kind)
    if layout == "paged":
        k, v = to_fp8(k), to_fp8(v)
    exact = attention(q, k, v)
    error = relative_error(run(layout, q, k, v), exact)
    assert error <= relative_error(attention(q, k, v, to_fp8).bfloat16(), exact)


@each_layout
@pytest.mark.parametrize("place", [5, 64_001, 127_990])
def test_a_planted_key_among_128_000_is_found(layout, place):
    """It has 0.6 of the weight. The rest is spread thin, and an fp8 sum would drop it."""
    q, k, v = sample("plain", 192 * 17, 128_000)  # enough jobs that none is split
    q = q[:1, :1].sign().expand_as(q).contiguous()
    k[place], v = q[0, 0] * 1.125, v + 1
    v[place] = 4 * v[place].sign()
    k, v = to_fp8(k).bfloat16(), to_fp8(v).bfloat16()
    assert relative_error(run(layout, q, k, v)[-1:], attention(q[:1], k, v)) < 0.06


@pytest.mark.parametrize(
    ("attn_type", "fields"),
    [
        ("encoder", {}),
        ("decoder", {"has_sinks": True, "head_size": 104, "value_head_size": 120}),
        ("decoder", {"num_heads": 14, "dtype": torch.float16}),
    ],
)
def test_dense_shapes_and_log_sum_exps(attn_type, fields):
    backend = hopper("dense", attn_type, matmul_dtype=FP8, **fields)
    shapes = (3, 1100, 1100), (1, 3, 40_001), (2, 130, 2049), (1, 200, 70), (70, 40, 1), (1, 9, 0)
    for batch, queries, keys in shapes:
        q, k, v, sinks = random_inputs(backend, (batch, queries), (batch, keys))
        k = (k + 1).transpose(1, 2).contiguous().transpose(1, 2)  # the mean moves only the lse
        out, lse = backend.run(q, k, v, sinks=sinks)
        wanted_out, wanted_lse = reference_for(backend).run(q, k, v, sinks=sinks)
        assert (out - wanted_out).float().norm() <= 0.05 * wanted_out.float().norm()
        torch.testing.assert_close(lse, wanted_lse, atol=0.06, rtol=0)


@each_layout
def test_zeros_give_the_mean_value_and_huge_scores_one_value(layout):
    q, k, v = sample("plain", 100, 2048)
    k, v = to_fp8(k).bfloat16(), to_fp8(v + 2).bfloat16()
    for pair in ((q * 0, k), (q, k * 0)):
        assert relative_error(run(layout, *pair, v), attention(*pair, v)) < 0.02
    q = k[:100].repeat_interleave(4, 1) * 1e12
    assert relative_error(run(layout, q, k, v), v[:100].repeat_interleave(4, 1)) < 0.05


def test_a_graph_replays_a_quantised_call_to_the_bit():
    inputs = sample("plain", 700, 5000)
    expected = run("dense", *inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = run("dense", *inputs)
    for _ in range(2):
        graph.replay()
        assert torch.equal(out, expected)


@pytest.mark.parametrize("spoilt", [0, 1, 2], ids=list("qkv"))
def test_quantising_hides_no_nan(spoilt):
    inputs = sample("plain", 100, 2048)
    inputs[spoilt][77, 0, 5] = torch.nan
    out = run("dense", *inputs)
    assert out[77, 0].isnan().any() and out[:, 4:].isfinite().all()

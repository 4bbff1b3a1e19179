"""The stand-in refuses what the device would get wrong, and computes what Intel documents."""

import math
import sys

import pytest
import torch
import torch.nn.functional as F

from accel_hpu import standin
from accel_hpu.device import bridge
from accel_hpu.standin.fused_sdpa import Arguments

Q, K = torch.zeros(2, 4, 3, 8), torch.zeros(2, 2, 5, 8)
RAMP = torch.arange(5.0).view(1, 1, 5, 1).expand_as(K)
LENGTHS = torch.tensor([3, 2], dtype=torch.int32)
LONG = torch.zeros(1, 1, 1, 1, dtype=torch.bfloat16)


@pytest.fixture
def runtime(without_card):
    return standin.install()


def apply(runtime, **arguments):
    return runtime.kernel.apply(*Arguments(**{"q": Q, "k": K, "v": RAMP} | arguments))


REFUSALS = {
    "both causality and a mask": {"is_causal": True, "attn_mask": torch.zeros(2, 1, 3, 5)},
    "valid_seq_len in causal": {"valid_seq_len": LENGTHS},
    "an int32 length": {"is_causal": True, "valid_seq_len": LENGTHS.long()},
    "no softmax mode": {"softmax_mode": "exact"},
    "left or right": {"seq_padding_type": "both"},
    "bfloat16 only": {"softmax_mode": "fp32"},
    "rank 4": {"attn_mask": torch.zeros(3, 5)},
    "the dtype of q": {"attn_mask": torch.zeros(2, 1, 3, 5, dtype=torch.bfloat16)},
    "shaped as one of": {"attn_mask": torch.zeros(1, 1, 3, 5)},
    "float32 or bfloat16": {"q": Q.half(), "k": K.half(), "v": K.half()},
    "drops a window": {"window_size": (2, 0), "is_causal": True, "recompute_mode": False},
    "a sink without recompute": {"sink": torch.zeros(4), "recompute_mode": False},
    "byte plane": dict.fromkeys("qkv", LONG.expand(1, 1, 2**15, 8))
    | {"attn_mask": LONG.expand(1, 1, 2**15, 2**15)},
}


@pytest.mark.parametrize("rule", REFUSALS)
def test_refusals(runtime, rule):
    with pytest.raises(RuntimeError, match=rule):
        apply(runtime, **REFUSALS[rule])


def test_arguments_go_by_position_and_older_releases_take_13(runtime):
    with pytest.raises(TypeError, match="keyword"):
        runtime.kernel.apply(Q, K, K, is_causal=True)
    with pytest.raises(AttributeError):
        apply(runtime, softmax_mode=None)
    older = standin.install("1.19.0")
    assert older.kernel.apply(*Arguments(Q, K, K)[:13]).shape == Q.shape
    with pytest.raises(TypeError, match="at most 13"):
        older.kernel.apply(*Arguments(Q, K, K)[:14])


@pytest.mark.parametrize(
    ("arguments", "means"),
    [
        ({"is_causal": True}, [0, 0.5, 1]),
        ({"is_causal": True, "window_size": (2, 0)}, [0, 0.5, 1.5]),
        ({"sink": torch.zeros(4)}, [10 / 6] * 3),
        ({"attn_mask": torch.ones(2, 1, 3, 5).tril(-1).bool()}, [math.nan, 0, 0.5]),
        ({"attn_mask": torch.full((2, 1, 1, 5), -3e38)}, [math.nan] * 3),
        (
            {"is_causal": True, "valid_seq_len": LENGTHS, "seq_padding_type": "right"},
            [0, 0.5, math.nan],
        ),
        ({"k": K[:, :, :0], "v": K[:, :, :0]}, [math.nan] * 3),
    ],
    ids=["top_left", "window", "sink", "masked_row", "swamped_row", "padded_row", "empty"],
)
def test_known_values(runtime, arguments, means):
    out = apply(runtime, **arguments)[1, 3, :, 0]
    torch.testing.assert_close(out, torch.tensor(means).float(), equal_nan=True)


def test_a_masked_nan_leaks_as_it_would_on_the_device(runtime):
    v = RAMP.clone().index_fill(2, torch.tensor(4), math.nan)
    assert apply(runtime, v=v, is_causal=True).isnan().all()


def test_it_agrees_with_torch(runtime):
    q, k, v = torch.randn(2, 4, 300, 8), torch.randn(2, 2, 40, 8), torch.randn(2, 2, 40, 6)
    mask = torch.randn(2, 4, 300, 40)
    expected = F.scaled_dot_product_attention(q, k, v, mask, scale=0.2, enable_gqa=True)
    torch.testing.assert_close(apply(runtime, q=q, k=k, v=v, attn_mask=mask, scale=0.2), expected)


def test_each_distinct_shape_is_a_compilation(runtime):
    for q in (Q, Q + 1, Q[:, :, :2]):
        apply(runtime, q=q)
    assert len(runtime.compiler.shapes) == 2


def statistics(q, k, mode):
    arguments = None, 0.0, 1.0, False, True, mode, None, "right"
    return torch.ops.hpu.sdpa_recomp_fwd(q, k, k, *arguments)[1:3]


@pytest.mark.parametrize(("mode", "row_max"), [("none", 256), ("fp32", 257)])
def test_the_operators_maximum_is_rounded_outside_the_fp32_mode(runtime, mode, row_max):
    q, k = torch.ones(1, 1, 1, 2).bfloat16(), torch.tensor([256.0, 1]).bfloat16().repeat(1, 1, 4, 1)
    assert [x.item() for x in statistics(q, k, mode)] == [row_max, 0.25]


def test_the_operator_broadcasts_heads_and_does_not_group_them(runtime):
    with pytest.raises(RuntimeError, match="broadcast"):
        statistics(Q, K, "none")
    with pytest.raises(RuntimeError, match="lower case"):
        statistics(K, K, "None")
    assert statistics(Q.unflatten(1, (2, 2)), K[:, :, None], "none")[0].shape == (2, 2, 2, 3, 1)


def test_a_long_stable_sort_is_refused(runtime):
    with runtime.compiler, pytest.raises(RuntimeError, match="on the host"):
        torch.zeros(2, 38).sort(dim=-1, stable=True)


def test_uninstalling_leaves_nothing(runtime):
    assert bridge.version() == "1.24.1" and not hasattr(torch, "hpu")
    standin.uninstall()
    assert bridge.version() is None and not bridge.is_installed() and "pyhlml" not in sys.modules

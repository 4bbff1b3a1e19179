"""A vendor's layer operators against plain torch's, which `tests/ops` holds to the formulas."""

import torch

from accel import ops
from accel.ops import native
from tests.support import assert_same


def arguments_for(operator, dtype, device, heads=3, size=16, width=16):
    """None is contiguous."""

    def randn(*shape):
        return torch.randn(*shape, 2).to(device, dtype)[..., 0]

    rows, weight = randn(1200, size), randn(size)
    return {
        "rms_norm": (rows, weight, 0.5),
        "fused_add_rms_norm": (rows, randn(1200, size), weight, 0.5),
        "silu_and_mul": (rows,),
        "rotary_embedding": (randn(5, heads, size), randn(5, 1, size), *randn(2, 5, width)),
    }[operator]


def check_operator(operator, providers, dtype, device, **sizes):
    arguments = arguments_for(operator, dtype, device, **sizes)
    exact = [x.cpu().double() if torch.is_tensor(x) else x for x in arguments]
    actual = getattr(ops, operator)(*arguments, providers=providers)
    expected = getattr(native, operator)(*exact)
    if torch.is_tensor(actual):
        actual, expected = (actual,), (expected,)
    assert_same(tuple(x.cpu() for x in actual), tuple(x.to(dtype) for x in expected))

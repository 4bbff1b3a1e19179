"""The provider `habana`, and the stand-in's rules for its kernels."""

from importlib import import_module

import pytest
import torch

import accel
from tests.vendor_ops import check_operator

each_operator = pytest.mark.parametrize(
    "operator", ["rms_norm", "fused_add_rms_norm", "rotary_embedding"]
)


@each_operator
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("width", [6, 16])
def test_each_operator(platform, operator, dtype, width):
    assert platform.get_default_ir_op_priority()[operator] == ["habana", "native"]
    check_operator(operator, ["habana"], dtype, platform.get_torch_device(), width=width)


@each_operator
def test_float16_goes_to_plain_torch(platform, operator):
    check_operator(operator, None, torch.float16, platform.get_torch_device())
    with pytest.raises(accel.UnsupportedError, match="native"):
        check_operator(operator, ["habana"], torch.float16, platform.get_torch_device())


def test_the_gate_has_only_plain_torch(platform):
    check_operator("silu_and_mul", None, torch.bfloat16, platform.get_torch_device())
    with pytest.raises(accel.InvalidInputError, match="no provider 'habana'"):
        check_operator("silu_and_mul", ["habana"], torch.bfloat16, platform.get_torch_device())


def test_the_stand_in_keeps_the_kernels_rules(without_card, platform):
    norm = import_module("habana_frameworks.torch.hpex.normalization").FusedRMSNorm.apply
    rotate = import_module("habana_frameworks.torch.hpex.kernels").apply_rotary_pos_emb
    x = torch.ones(2, 1, 4)
    assert rotate(x.bfloat16(), x, x).dtype is torch.float32
    with pytest.raises(RuntimeError, match="three axes"):
        norm(x[0], x[0, 0], 0.1)
    with pytest.raises(RuntimeError, match="bfloat16"):
        norm(x.half(), x[0, 0].half(), 0.1)
    with pytest.raises(RuntimeError, match="full width"):
        rotate(x, x[..., :2], x[..., :2])
    with pytest.raises(TypeError):
        rotate(x, cos=x, sin=x)

"""The provider `ascend`, and the stand-in's rules for its operators."""

import pytest
import torch

import accel
from accel import ops
from accel_npu import standin
from accel_npu.device.vendor import torch_npu
from tests.vendor_ops import check_operator

each_operator = pytest.mark.parametrize("operator", ops.__all__)


@each_operator
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_each_operator(npu, operator, dtype):
    assert npu.get_default_ir_op_priority()[operator] == ["ascend", "native"]
    check_operator(operator, ["ascend"], dtype, npu.get_torch_device())


@pytest.mark.parametrize("sizes", [{"width": 6}, {"size": 900, "width": 894}, {"heads": 999}])
def test_partial_and_largest_rotations(npu, sizes):
    check_operator("rotary_embedding", ["ascend"], torch.float32, npu.get_torch_device(), **sizes)


@pytest.mark.parametrize(
    ("operator", "chip", "dtype", "sizes"),
    [
        *((operator, "Ascend910B3", torch.float64, {}) for operator in ops.__all__),
        ("rms_norm", "Ascend310P3", torch.bfloat16, {}),
        ("fused_add_rms_norm", "Ascend310P3", torch.bfloat16, {}),
        ("rotary_embedding", "Ascend910B3", torch.float32, {"size": 896, "width": 896}),
        ("rotary_embedding", "Ascend910B3", torch.float32, {"heads": 1000}),
    ],
)
def test_what_the_device_rejects_goes_to_plain_torch(simulate, operator, chip, dtype, sizes):
    simulate(chip=chip)
    with standin.watch() as usage:
        check_operator(operator, None, dtype, "cpu", **sizes)
    assert not usage.operators
    with pytest.raises(accel.UnsupportedError, match="native"):
        check_operator(operator, ["ascend"], dtype, "cpu", **sizes)


@pytest.mark.parametrize(
    ("name", "arguments", "rule"),
    [
        ("npu_rms_norm", lambda x: (x[0], x[0]), "2 to 8"),
        ("npu_rms_norm", lambda x: (x, x[0].half()), "gamma"),
        ("npu_rms_norm", lambda x: (x.double(), x[0]), "float64"),
        ("npu_add_rms_norm", lambda x: (x.half(), x.half(), x[0]), "one dtype"),
        ("npu_add_rms_norm", lambda x: (x[:0], x[:0], x[0]), "empty"),
        ("npu_swiglu", lambda x: (x[:, :4],), "contiguous"),
        ("npu_swiglu", lambda x: (x[:1, :3],), "even"),
        ("npu_rotary_mul", lambda x: [x[None, :, None]] * 3, "below 896"),
        ("npu_rotary_mul", lambda x: [x[None, :, None, :n] for n in (8, 4, 4)], "r1 and r2"),
    ],
)
def test_the_stand_in_rejects(simulate, name, arguments, rule):
    simulate()
    with pytest.raises(RuntimeError, match=rule):
        getattr(torch_npu(), name)(*arguments(torch.ones(2, 896)))

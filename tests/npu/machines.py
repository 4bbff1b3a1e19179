"""The machines that the Ascend tests run on."""

from contextlib import contextmanager

import pytest
import torch

import accel
import accel_npu
from accel import dense
from accel.attn.capabilities import machine_reasons
from accel.platform import detection
from accel_npu import standin
from accel_npu.device import nodes
from accel_npu.platform import NpuPlatform
from accel_npu.standin.platform import StandInPlatform
from tests.support import make_spec

HAS_DEVICE = bool(nodes.visible_count(nodes.count())) and accel_npu._has_torch_npu()
RELEASES = ("device",) if HAS_DEVICE else ("8.2.RC1", "8.3.RC1", "9.0.0")

each_release = pytest.mark.parametrize("npu", RELEASES, indirect=True)


def forget_detection():
    for remembering in (detection.find, detection._detect, detection._load, dense._layers):
        remembering.cache_clear()


@contextmanager
def simulated(cann="9.0.0", **machine):
    """The platform that ACCEL_SIMULATE gives, or one on a stand-in for another `machine`."""
    if HAS_DEVICE:
        pytest.skip("it needs the stand-in, which cannot replace the real torch_npu")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(nodes.VISIBLE_DEVICES, raising=False)
        patch.setenv("ACCEL_SIMULATE", f"npu:{cann}")
        patch.setenv("ACCEL_PLATFORM", "npu")
        forget_detection()
        try:
            platform = accel.get_platform()
            assert isinstance(platform, StandInPlatform)
            if machine:
                standin.install(cann, **machine)
                NpuPlatform.__init__(platform)
            yield platform
        finally:
            standin.remove()
            forget_detection()


@contextmanager
def under_test(release):
    if HAS_DEVICE:
        yield accel.get_platform("npu")
    else:
        with simulated(release) as platform:
            yield platform


def backend_on(platform, name, layout="paged", attn_type="decoder", **fields):
    """A named backend, or the automatic one for `None`. Skips on a device that lacks it."""
    spec = make_spec(layout, attn_type, **{"dtype": torch.bfloat16} | fields)
    machine = platform.get_machine()
    for backend in platform.attention_order(machine) if HAS_DEVICE else ():
        if backend.name == name and (
            reasons := list(machine_reasons(backend.capabilities, machine))
        ):
            pytest.skip(f"{name}: {'; '.join(reasons)}")
    return platform.get_attn_backend(spec, name)

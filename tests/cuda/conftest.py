"""`nvidia(...)` gives the real platform on a made-up machine, with its tensors on the CPU."""

import sys
from types import ModuleType

import pytest
import torch

from accel.attn.backends.varlen import backend as varlen
from accel.platform import base, detection
from accel_cuda import platform
from accel_cuda.backends import flashinfer_wrappers as wrappers
from accel_cuda.backends import hub
from accel_cuda.device import cards, nvml, packages
from accel_cuda.device.visibility import DEVICE_ORDER, VISIBLE_DEVICES
from tests.cuda.standins import flash, flashinfer, sage
from tests.cuda.standins.nvml import Gpu, Nvml
from tests.cuda.standins.runtime import Runtime

STANDINS = {
    "flashinfer": flashinfer.modules,
    "flash-attn-2": flash.version_2,
    "flash-attn-3": flash.version_3,
    "flash-attn-4": flash.version_4,
    "kernels": flash.hub,
    "sageattention": sage.version_1,
    "sageattn3": sage.version_3,
}


class PlatformOnCpu(platform.CudaPlatform):
    runtime: Runtime

    def get_torch_device(self, device=None):
        self.device_index(device)
        return torch.device("cpu")


def forget_the_machine():
    for function in (
        *(cards._cards_under, packages._probe, platform._packages_for, hub._fetch),
        *(detection.find, detection._detect, detection._load, base._log_once),
    ):
        function.cache_clear()
    wrappers._idle.clear()
    varlen._captured.clear()


@pytest.fixture
def plug_in(monkeypatch, tmp_path):
    """Puts these cards behind NVML, with a CUDA build of torch that must not start CUDA."""

    def start_cuda(*_):
        raise AssertionError("CUDA was started")

    def plug(*gpus):
        forget_the_machine()
        monkeypatch.setitem(sys.modules, "pynvml", Nvml(gpus))
        monkeypatch.setattr(nvml, "DEVICE_NODES", tmp_path)
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
        monkeypatch.setattr(torch.cuda, "get_device_properties", start_cuda)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))
        monkeypatch.setattr(cards, "uuids_from_driver", start_cuda)
        for variable in (VISIBLE_DEVICES, DEVICE_ORDER):
            monkeypatch.delenv(variable, raising=False)

    yield plug
    forget_the_machine()


@pytest.fixture
def nvidia(monkeypatch, plug_in):
    with torch.library._scoped_library("aten", "IMPL") as library:
        runtime = Runtime()
        runtime.install(monkeypatch, library)

        def machine(capability, *installed, name="Some GPU", cudnn=(9, 19, 0)):
            plug_in(Gpu(name, capability))
            runtime.capability, runtime.cudnn = capability, cudnn
            for probe in packages.PROBES.values():
                monkeypatch.setitem(sys.modules, probe.module, None)
            for package in installed:
                for path, members in STANDINS[package](runtime).items():
                    monkeypatch.setitem(sys.modules, path, ModuleType(path))
                    vars(sys.modules[path]).update(members)
            made = PlatformOnCpu()
            made.runtime = runtime
            return made

        yield machine

"""Finding Ascend devices, and the messages when the software for them is incomplete."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import accel
import accel_npu
from accel_npu import standin
from accel_npu.device import nodes
from tests.npu.machines import HAS_DEVICE, forget_detection

pytestmark = pytest.mark.skipif(HAS_DEVICE, reason="these tests make up their own machines")
ROOT = Path(__file__).parents[2]
CONTROL_NODES = ("davinci_manager", "devmm_svm", "hisi_hdc")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes device nodes, and a torch_npu whose import runs `library`."""

    def make(devices, library=None):
        for name in (*CONTROL_NODES, *(f"davinci{index}" for index in devices)):
            (tmp_path / name).touch()
        if library is not None:
            (tmp_path / "torch_npu.py").write_text(library)
            monkeypatch.syspath_prepend(tmp_path)

    monkeypatch.setattr(nodes, "FOLDER", tmp_path)
    monkeypatch.delenv(nodes.VISIBLE_DEVICES, raising=False)
    monkeypatch.delenv("ASCEND_HOME_PATH", raising=False)
    forget_detection()
    yield make
    standin.remove()
    forget_detection()


NO_CANN = "raise ImportError('libhccl.so: cannot open shared object file')"


def test_a_device_node_is_found_without_importing_the_library(machine):
    machine([7], "raise SystemExit('imported')")
    assert accel_npu.detect() == accel_npu.PLATFORM_CLASS


def test_control_nodes_are_no_devices(machine):
    machine([], "")
    assert accel_npu.detect() is None
    assert "davinci<n>" in accel_npu.why_absent()


VISIBLE = {
    "0,1,2,3": 4,
    "2": 1,
    "1,3": 2,
    "": 0,
    "3,1": 0,
    "1,1": 0,
    "-1": 0,
    "0, 1": 1,
    "0,1,": 2,
    "0,,1": 1,
    "0,9,2": 1,
    "4": 0,
    "1;2": 1,
    " 0": 0,
}


@pytest.mark.parametrize(("listed", "count"), VISIBLE.items())
def test_visible_devices_follow_the_vendors_rules(machine, monkeypatch, listed, count):
    machine(range(4), "")
    monkeypatch.setenv(nodes.VISIBLE_DEVICES, listed)
    assert nodes.visible_count(nodes.count()) == count
    assert bool(accel_npu.detect()) == bool(count)
    standin.install(devices=4)
    assert torch.npu.device_count() == count


def test_asking_for_hidden_devices_names_the_variable(machine, monkeypatch):
    machine(range(2), "")
    monkeypatch.setenv(nodes.VISIBLE_DEVICES, "1,0")
    with pytest.raises(accel.PlatformError, match=r"ASCEND_RT_VISIBLE_DEVICES='1,0'.*ascending"):
        accel.get_platform("npu")


@pytest.mark.parametrize("devices", [2, 0])
def test_falling_back_to_the_cpu_names_the_variable(machine, monkeypatch, caplog, devices):
    machine(range(devices), "")
    monkeypatch.setenv(nodes.VISIBLE_DEVICES, "1,0")
    monkeypatch.setattr("accel_cuda.detect", lambda: None)
    assert accel.get_platform().is_cpu()
    assert caplog.text.count("ASCEND_RT_VISIBLE_DEVICES='1,0'") == bool(devices)
    for device in (1, "npu:0"):
        with pytest.raises(accel.InvalidInputError) as caught:
            accel.get_platform().set_device(device)
        assert ("ASCEND_RT_VISIBLE_DEVICES" in str(caught.value)) == bool(devices)


def test_one_hidden_device_names_the_variable(machine, monkeypatch):
    monkeypatch.setenv("ACCEL_SIMULATE", "npu")
    monkeypatch.setenv(nodes.VISIBLE_DEVICES, "0")
    with pytest.raises(accel.InvalidInputError, match="ASCEND_RT_VISIBLE_DEVICES='0'"):
        accel.get_platform().set_device(1)


def test_a_device_without_torch_npu_says_what_to_install(machine):
    machine([0])
    assert accel_npu.detect() is None
    with pytest.raises(accel.PlatformError, match=r'pip install "\.\[npu\]"'):
        accel.get_platform("npu")


def test_a_device_without_cann_says_what_to_install_and_the_cause(machine):
    machine([0], NO_CANN)
    with pytest.raises(accel.PlatformError, match=r"Ascend-cann-toolkit.*set_env\.sh.*libhccl\.so"):
        accel.get_platform("npu")


def test_torch_npu_alone_is_no_platform_and_says_why(machine):
    machine([], NO_CANN)
    assert accel_npu.detect() is None
    with pytest.raises(accel.PlatformError, match=r"no device node.*without CANN.*set_env\.sh"):
        accel.get_platform("npu")


def test_a_torch_npu_for_another_torch_gives_its_cause(machine):
    machine([0], "raise RuntimeError('undefined symbol: _ZN3c10')")
    with pytest.raises(accel.PlatformError, match=r"release made for torch.*undefined symbol"):
        accel.get_platform("npu")


@pytest.mark.parametrize(
    ("value", "version"),
    [("npu", "9.0.0"), (" NPU: 8.2.RC1 ", "8.2.RC1"), ("npu:", "9.0.0"), ("npu:not known", None)],
)
def test_the_variable_turns_the_stand_in_on(machine, monkeypatch, value, version):
    monkeypatch.setenv("ACCEL_SIMULATE", value)
    platform = accel.get_platform("npu")
    assert platform.get_device_version() == version
    assert platform.get_torch_device() == torch.device("cpu")


@pytest.mark.parametrize("value", ["", "hpu", "npux"])
def test_the_stand_in_is_never_a_fallback(machine, monkeypatch, value):
    monkeypatch.setenv("ACCEL_SIMULATE", value)
    with pytest.raises(accel.PlatformError, match="no device node"):
        accel.get_platform("npu")
    assert "torch_npu" not in sys.modules


def test_a_version_that_is_none_is_refused(machine, monkeypatch):
    monkeypatch.setenv("ACCEL_SIMULATE", "npu:latest")
    with pytest.raises(
        accel.PlatformError, match=r"available: ACCEL_SIMULATE.*'latest'.*npu:8\.2\.RC1"
    ):
        accel.get_platform("npu")


def test_the_stand_in_leaves_nothing_behind(machine):
    standin.install()
    standin.remove()
    assert not [name for name in sys.modules if name.startswith("torch_npu")]
    assert not hasattr(torch, "npu") and not hasattr(torch.version, "cann")


def test_a_new_process_detects_lightly_and_describes_without_the_library():
    program = """
import os, sys, accel_npu
assert accel_npu.detect() is None and "accel_npu.platform" not in sys.modules
from accel_npu.platform import NpuPlatform
assert "torch_npu" not in sys.modules and NpuPlatform.described_machines()
import accel
os.environ["ACCEL_SIMULATE"] = "npu:8.3.RC1"
print(accel.current_platform.name, accel.current_platform.get_device_version())
"""
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=environment)
    assert printed.split() == [b"npu", b"8.3.RC1"]

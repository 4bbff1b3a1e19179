"""Finding cards, and their facts, without starting CUDA: `plug_in` fails a test that starts it."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import accel
import accel_npu
from accel.platform.detection import find
from accel_cuda.device import cards, nvml
from tests.cuda.standins.nvml import GIB, Gpu

FIRST = Gpu(uuid="GPU-aaaa1111-0000-4000-8000-000000000000")
TWIN = Gpu(uuid="GPU-aaaa2222-0000-4000-8000-000000000000")
RTX = Gpu("GeForce RTX 5090", (12, 0), "GPU-bbbb1111-0000-4000-8000-000000000000", 32 * GIB)
B300 = Gpu("NVIDIA B300", (10, 3), "GPU-cccc1111-0000-4000-8000-000000000000", 288 * GIB)
SLICES = (
    Gpu("A100 MIG 3g.40gb", None, "MIG-dddd1111-0000-5000-8000-000000000000", 40 * GIB),
    Gpu("A100 MIG 2g.20gb", None, "MIG-dddd2222-0000-5000-8000-000000000000", 20 * GIB),
)
SLICED = Gpu("A100", (8, 0), "GPU-eeee1111-0000-4000-8000-000000000000", slices=SLICES)


def facts():
    platform = accel.get_platform()
    queries = "get_device_name", "get_device_capability", "get_device_total_memory"
    return [
        tuple(getattr(platform, query)(index) for query in queries)
        for index in range(platform.get_device_count())
    ]


def facts_of(*gpus):
    return [(gpu.name, gpu.capability or SLICED.capability, gpu.memory) for gpu in gpus]


def cuda_says(monkeypatch, *gpus):
    def properties(index):
        gpu = gpus[index]
        major, minor = gpu.capability
        return SimpleNamespace(
            name=gpu.name, major=major, minor=minor, total_memory=gpu.memory, uuid=gpu.uuid[4:]
        )

    monkeypatch.setattr(torch.cuda, "get_device_properties", properties)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gpus))


def test_facts_come_from_nvml(plug_in):
    plug_in(FIRST, TWIN)
    platform = accel.get_platform()
    assert platform.is_cuda() and platform.dist_backend == "nccl"
    assert facts() == facts_of(FIRST, TWIN)
    assert platform.get_torch_device() == torch.device("cuda:0")
    assert platform.get_torch_device("cuda:1") == torch.device("cuda:1")
    assert platform.get_device_version() == "13.0"
    assert sys.modules["pynvml"].users == 0
    with pytest.raises(accel.InvalidInputError, match="device 2 does not exist"):
        platform.get_device_name(2)


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        (B300.uuid, [B300]),
        ("GPU-cc", [B300]),
        ("GPU-CCCC1111", [B300]),
        (SLICES[1].uuid, [SLICES[1]]),
        (f"{B300.uuid}, {RTX.uuid}", [B300, RTX]),
        ("GPU-bb,GPU-aaaa,GPU-cc", [RTX]),  # the second is ambiguous, and ends the list
        ("GPU-bb,-1,GPU-cc", [RTX]),
    ],
)
def test_uuids_name_cards_in_any_order(plug_in, monkeypatch, visible, expected):
    plug_in(FIRST, TWIN, RTX, SLICED, B300)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert facts() == facts_of(*expected)


@pytest.mark.parametrize(
    ("visible", "expected"),
    [("1", [B300]), ("2,0", [FIRST, RTX]), (" 1 , 0 ,", [B300, RTX]), ("0,7,1", [RTX])],
)
def test_indices_follow_the_bus_when_told_to(plug_in, monkeypatch, visible, expected):
    plug_in(RTX, B300, FIRST)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert facts() == facts_of(*expected)


@pytest.mark.parametrize("visible", ["", "-1", "2", "0,0", "none", "GPU-ffff"])
def test_hidden_cards_leave_the_cpu(plug_in, monkeypatch, caplog, visible):
    plug_in(FIRST, TWIN)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert accel.get_platform().is_cpu()
    assert f"CUDA_VISIBLE_DEVICES='{visible}'" in caplog.text
    with pytest.raises(accel.PlatformError, match=f"CUDA_VISIBLE_DEVICES='{visible}'"):
        accel.get_platform("cuda")


def test_one_hidden_card_names_the_variable(plug_in, monkeypatch):
    plug_in(FIRST, TWIN)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with pytest.raises(accel.InvalidInputError, match="CUDA_VISIBLE_DEVICES='1'"):
        accel.get_platform().get_device_name(1)


@pytest.mark.parametrize(
    ("gpus", "visible", "shown"),
    [
        ([RTX, B300], None, [B300, RTX]),
        ([RTX, B300], "0", [B300]),
        ([SLICED], None, [SLICES[1]]),
        ([SLICED], f"{SLICES[1].uuid},{SLICES[0].uuid}", [SLICES[1]]),
        ([SLICED], f"MIG-{SLICED.uuid}/1/0", [SLICES[0]]),
    ],
)
def test_what_nvml_cannot_know_is_asked_of_a_child(plug_in, monkeypatch, gpus, visible, shown):
    plug_in(*gpus)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(cards, "uuids_from_driver", lambda: [gpu.uuid[4:] for gpu in shown])
    assert facts() == facts_of(*shown)


def test_without_the_childs_answer_torch_is_asked(plug_in, monkeypatch):
    plug_in(RTX, B300)
    monkeypatch.setattr(cards, "uuids_from_driver", lambda: None)
    cuda_says(monkeypatch, B300, RTX)
    assert facts() == facts_of(B300, RTX)


def test_without_nvidia_ml_py_torch_is_asked(plug_in, monkeypatch):
    plug_in(FIRST, TWIN)
    monkeypatch.setitem(sys.modules, "pynvml", None)
    cuda_says(monkeypatch, FIRST, TWIN)
    assert facts() == facts_of(FIRST, TWIN)
    with pytest.raises(accel.PlatformError, match="nvidia-ml-py"):
        accel.get_platform().is_fully_connected()


def test_once_cuda_has_started_the_variable_no_longer_counts(plug_in, monkeypatch):
    plug_in(RTX, B300)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", RTX.uuid)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    cuda_says(monkeypatch, RTX, B300)
    assert accel.get_platform().get_device_name() == B300.name


def test_a_cpu_build_of_torch_is_named_as_the_reason(plug_in, monkeypatch):
    plug_in(FIRST)
    monkeypatch.setattr(torch.version, "cuda", None)
    assert accel.get_platform().is_cpu()
    assert "GPU is present, but torch" in find("cuda").reason and "CPU build" in find("cuda").reason


def test_without_a_driver_or_a_card_the_cpu_serves(plug_in):
    plug_in()
    assert accel.get_platform().is_cpu()
    assert find("cuda").reason == "no NVIDIA GPU was found"


@pytest.mark.parametrize(("visible", "is_blamed"), [("0", False), ("1", True), ("", True)])
def test_without_nvml_the_variable_is_blamed_only_if_it_hides(
    plug_in, monkeypatch, visible, is_blamed
):
    plug_in()
    (nvml.DEVICE_NODES / "nvidia0").touch()
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert ("CUDA_VISIBLE_DEVICES" in find("cuda").reason) == is_blamed


@pytest.mark.parametrize("visible", [None, "0", "0,1"])
def test_a_card_with_a_broken_driver_is_an_error_with_its_cause(plug_in, monkeypatch, visible):
    def start():
        raise RuntimeError("driver/library version mismatch")

    plug_in()
    (nvml.DEVICE_NODES / "nvidia0").touch()
    monkeypatch.setattr(torch.cuda, "init", start)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with pytest.raises(accel.PlatformError, match="version mismatch; ACCEL_PLATFORM=cpu"):
        accel.get_platform()


def test_beside_another_accelerator_the_variable_decides(plug_in, monkeypatch):
    plug_in(FIRST)
    monkeypatch.setattr(accel_npu, "detect", lambda: "accel_npu.platform.NpuPlatform")
    with pytest.raises(accel.PlatformError, match="cuda, npu; set ACCEL_PLATFORM"):
        accel.get_platform()
    monkeypatch.setenv("ACCEL_PLATFORM", "cuda")
    assert accel.get_platform().is_cuda()


def test_nvlink_is_asked_about_the_visible_cards(plug_in, monkeypatch):
    plug_in(*(Gpu(uuid=f"GPU-{i}", island=island) for i, island in enumerate([0, 1, 0, 1, None])))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1,0,4")
    is_fully_connected = accel.get_platform().is_fully_connected
    assert is_fully_connected([0, 1]) and is_fully_connected([3])
    assert not (is_fully_connected([0, 2]) or is_fully_connected([0, 3]) or is_fully_connected())


def test_the_stand_in_has_nvidias_names_and_numbers(plug_in):
    real = pytest.importorskip("pynvml")
    plug_in(FIRST)
    standin = sys.modules["pynvml"]
    for name in (name for name in dir(standin) if name.lower().startswith("nvml")):
        ours, theirs = getattr(standin, name), getattr(real, name)
        assert callable(theirs) if callable(ours) else ours == theirs, name


def test_the_platform_imports_no_kernel_package():
    code = """
import sys, accel_cuda
assert "accel_cuda.platform" not in sys.modules
import accel_cuda.platform
from accel_cuda.device.packages import PROBES
print([probe.module for probe in PROBES.values() if probe.module in sys.modules])
"""
    root = Path(accel.__file__).parents[1]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root, text=True) == "[]\n"

"""The real platform, over a stand-in for an XPU build of torch and for Intel's Triton."""

import os
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

import accel
import accel_xpu
from accel.errors import BuildError
from accel.platform.detection import find, platform_of
from accel_xpu import triton
from tests.support import make_spec
from tests.torch_devices import (  # noqa: F401
    GIB,
    check_attention,
    check_queries,
    detecting_anew,
    plug_in,
    stand_in,
)

PAGED = make_spec("paged", dtype=torch.bfloat16, head_size=128)


def card(index=0):
    return SimpleNamespace(
        name=f"Intel(R) Arc(TM) {index}",
        uuid=f"uuid-{index}",
        total_memory=12 * GIB,
        max_compute_units=160,
        gpu_subslice_count=20,
        local_mem_size=128 << 10,
        has_fp64=False,
        has_subgroup_matrix_multiply_accumulate=True,
        is_integrated_gpu=index == 1,
    )


@pytest.fixture
def intel(monkeypatch, tmp_path):
    """A machine with one GPU of Intel's and one of another vendor's, whose torch sees these."""
    for node, vendor in (("renderD128", "0x1002"), ("renderD129", "0x8086")):
        (tmp_path / node / "device").mkdir(parents=True)
        (tmp_path / node / "device" / "vendor").write_text(f"{vendor}\n")
    monkeypatch.setattr(accel_xpu, "DEVICE_NODES", tmp_path)
    monkeypatch.setattr(accel_xpu, "DEVICE_FACTS", tmp_path)
    monkeypatch.setattr(torch.version, "xpu", "20250301")
    stand_in(monkeypatch, torch.xpu, device=nullcontext)
    yield lambda *cards: plug_in(monkeypatch, torch.xpu, cards)
    triton._runtime_for.cache_clear()


@pytest.fixture
def driver(monkeypatch):
    """Intel's Triton, whose target holds a dict."""
    chip = SimpleNamespace(backend="xpu", arch={"arch": "bmg", "sizes": [16, 32]}, warp_size=32)
    active = SimpleNamespace(get_current_target=lambda: chip)
    modules = {
        "triton": {"__version__": "3.6.0"},
        "triton.backends": {"backends": {"intel": None}},
        "triton.runtime": {"driver": SimpleNamespace(active=active)},
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**members))
    return active


def test_queries(intel):
    state = intel(*(cards := [card(index) for index in range(3)]))
    platform = accel.get_platform()
    check_queries(platform, state, cards)
    assert platform.is_xpu() and platform_of(torch.device("xpu", 1)) is platform
    assert platform.dist_backend == "xccl" and platform.device_control_env_var == "ZE_AFFINITY_MASK"
    assert platform.num_compute_units() == 160 and not platform.supports_float64()
    assert [platform.is_integrated_gpu(index) for index in (0, 1)] == [False, True]


def test_a_gpu_that_torch_cannot_reach_is_an_error_with_its_cause(intel, monkeypatch):
    intel()
    monkeypatch.setenv("ZE_AFFINITY_MASK", "0.1")  # which is not the cause
    with pytest.raises(accel.PlatformError, match=r"Level Zero lists none.*ACCEL_PLATFORM=cpu"):
        accel.get_platform()
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(accel.PlatformError, match=r"may not open .*renderD129"):
        accel.get_platform()


@pytest.mark.parametrize(
    ("variable", "value"), [("ZE_AFFINITY_MASK", "1"), ("ONEAPI_DEVICE_SELECTOR", "opencl:cpu")]
)
def test_a_hidden_gpu_leaves_the_cpu_with_a_warning(intel, monkeypatch, caplog, variable, value):
    intel()
    monkeypatch.setenv(variable, value)
    assert accel.get_platform().is_cpu() and f"{variable}={value!r}" in caplog.text


def test_another_build_of_torch_is_named_as_the_reason(intel, monkeypatch):
    monkeypatch.setattr(torch.version, "xpu", None)
    assert accel.get_platform().is_cpu()
    assert "an Intel GPU is present, but" in find("xpu").reason


def test_a_triton_without_intels_backend_leaves_the_fallback(intel, driver):
    intel(card())
    sys.modules["triton.backends"].backends = {"nvidia": None}
    platform = accel.get_platform()
    verdict = platform.explain(PAGED)
    assert verdict.chosen == "TORCH_SDPA" and "has no intel backend" in str(verdict)
    assert not platform.supports_torch_inductor()


@pytest.mark.parametrize("name", ["TORCH_SDPA", "REFERENCE"])
def test_attention(intel, driver, name):
    intel(card())
    check_attention(accel.get_platform(), name)


def test_triton_is_told_of_the_real_chip(intel, driver, monkeypatch):
    intel(card())
    platform = accel.get_platform()
    assert platform.explain(PAGED).chosen == "TRITON_ATTN"
    runtime = platform.get_attn_backend(PAGED, "triton").device_runtime()
    target = runtime.target
    assert target.arch == driver.get_current_target().arch and target in {target}
    assert (target.backend, target.sms, target.shared_bytes) == ("xpu", 20, 128 << 10)
    stand_in(monkeypatch, torch.xpu, get_stream_from_external=lambda *given: given)
    assert runtime.stream_of(runtime.current_stream()) == (8, torch.device("xpu", 0))


def test_a_driver_that_cannot_start_is_a_failed_build(intel, driver):
    def fail():
        raise RuntimeError("Failed to find C++ compiler")

    intel(card())
    driver.get_current_target = fail
    with pytest.raises(BuildError, match=r"find C\+\+ compiler"):
        accel.get_platform().get_attn_backend(PAGED, "triton").device_runtime()

"""The real platform, over a stand-in for a ROCm build of torch and for the kernel's driver."""

import os
from types import SimpleNamespace

import pytest
import torch

import accel
import accel_rocm
from accel.kernels import InterpreterRuntime
from accel.platform.detection import find, platform_of
from accel.plugin import Machine, Package
from accel_rocm import triton
from tests.kernels.interpreter import LAUNCHED, interpreted, stop_child  # noqa: F401
from tests.support import check_dense, check_paged, make_spec, random_inputs
from tests.torch_devices import (  # noqa: F401
    GIB,
    check_attention,
    check_queries,
    detecting_anew,
    plug_in,
    stand_in,
)

CPU = torch.device("cpu")
MI300X = Machine(platform="rocm", device_name="MI300X", packages=(Package("triton"),))
PAGED = make_spec("paged", dtype=torch.bfloat16, head_size=128)


def card(index=0, arch="gfx942"):
    return SimpleNamespace(
        name=f"AMD Instinct {index}",
        uuid=f"uuid-{index}",
        major=9,
        minor=4,
        gcnArchName=f"{arch}:sramecc+:xnack-",
        multi_processor_count=304,
        total_memory=192 * GIB,
        is_integrated=0,
    )


@pytest.fixture
def amd(monkeypatch, tmp_path):
    """A machine whose kernel knows two GPUs, and whose torch sees these."""
    for node, identity in enumerate((0, 4101, 4102)):
        (tmp_path / str(node)).mkdir()
        (tmp_path / str(node) / "gpu_id").write_text(f"{identity}\n")
    (tmp_path / "kfd").touch()
    monkeypatch.setattr(accel_rocm, "TOPOLOGY", tmp_path)
    monkeypatch.setattr(accel_rocm, "DRIVER_NODE", tmp_path / "kfd")
    monkeypatch.setattr(torch.version, "hip", "7.1.25424")
    yield lambda *cards: plug_in(monkeypatch, torch.cuda, cards)
    triton._runtime_for.cache_clear()


def test_queries(amd):
    state = amd(*(cards := [card(index) for index in range(3)]))
    platform = accel.get_platform()
    check_queries(platform, state, cards)
    assert platform.is_rocm() and platform.get_device_version() == "7.1.25424"
    assert platform.num_compute_units() == 304 and not platform.is_integrated_gpu()
    assert platform.get_graph_wrapper_cls() is torch.cuda.CUDAGraph


@pytest.mark.parametrize(
    ("arch", "has_fp8", "dtype"),
    [("gfx90a", False, "e4m3fn"), ("gfx942", True, "e4m3fnuz"), ("gfx950", True, "e4m3fn")],
)
def test_fp8_goes_by_the_architecture(amd, arch, has_fp8, dtype):
    amd(card(arch=arch))
    platform = accel.get_platform()
    assert platform.supports_fp8() == has_fp8
    assert platform.fp8_dtype() is getattr(torch, f"float8_{dtype}")


def test_neither_the_device_type_nor_the_capability_passes_for_nvidia(amd):
    amd(card())
    platform = platform_of(torch.device("cuda", 0))
    assert platform.is_rocm() and platform_of(CPU).is_cpu()
    assert not platform.is_device_capability_family(90)
    verdict = platform.explain(PAGED, on_device=True)
    assert [each.name for each in verdict.candidates] == ["TRITON_ATTN", "TORCH_SDPA", "REFERENCE"]
    assert verdict.chosen == "TRITON_ATTN" and platform.supports_torch_inductor()
    with pytest.raises(accel.UnsupportedError, match="HOPPER_ATTN is not available here"):
        platform.get_attn_backend(PAGED, "hopper")
    with pytest.raises(accel.PlatformError, match="is a ROCm build"):
        accel.get_platform("cuda")


def test_a_broken_driver_is_an_error_with_its_cause(amd, monkeypatch):
    def init():
        raise RuntimeError("No HIP GPUs are available")

    amd()
    stand_in(monkeypatch, torch.cuda, init=init)
    with pytest.raises(accel.PlatformError, match=r"rocm.*No HIP GPUs.*ACCEL_PLATFORM=cpu"):
        accel.get_platform()
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(accel.PlatformError, match=r"may not open .*kfd"):
        accel.get_platform()


@pytest.mark.parametrize("vendor", ["HIP", "CUDA", "ROCR"])
@pytest.mark.parametrize("listed", ["", "-1", "2,0"])
def test_hidden_gpus_leave_the_cpu_with_a_warning(amd, monkeypatch, caplog, vendor, listed):
    amd()
    monkeypatch.setenv(f"{vendor}_VISIBLE_DEVICES", listed)
    assert accel.get_platform().is_cpu()
    assert f"{vendor}_VISIBLE_DEVICES={listed!r} leaves none visible" in caplog.text


def test_the_variables_compose_and_are_kept_in_agreement(amd, monkeypatch):
    amd(card(), card(1))
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "1,5,7")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,0")
    platform = accel.get_platform()
    assert [platform.device_id_to_physical_device_id(i) for i in (0, 1)] == [5, 1]
    platform.set_device_control_env_var("0,2")
    assert os.environ["HIP_VISIBLE_DEVICES"] == os.environ["CUDA_VISIBLE_DEVICES"] == "0,2"
    assert platform.device_id_to_physical_device_id(1) == 7
    platform.unset_device_control_env_var()
    assert not {"HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"} & os.environ.keys()


def test_another_build_of_torch_is_named_as_the_reason(amd, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    assert find("rocm").class_path is None
    assert "an AMD GPU is present, but" in find("rocm").reason


def test_without_the_linux_driver_torch_decides(amd):
    accel_rocm.DRIVER_NODE.unlink()
    amd()
    assert accel_rocm.detect() is None
    amd(card())
    assert accel.get_platform().is_rocm()


def test_the_fallback_is_right_and_refuses_a_capture_that_would_go_stale(amd, monkeypatch):
    amd(card())
    backend = check_attention(accel.get_platform(), "TORCH_SDPA")("packed")
    monkeypatch.setattr(torch.cpu, "is_current_stream_capturing", lambda: True, raising=False)
    room = accel.Capacity(sequences=1, tokens=2, max_query_len=2, max_kv_len=2)
    q, k, v, _ = random_inputs(backend, (2,), (2,))
    with pytest.raises(accel.UnsupportedError, match="cannot be captured"):
        backend.plan(accel.Batch(query_lens=[2]), room).run(q, k, v)


@pytest.mark.parametrize(
    ("arch", "warp_size", "kib", "has_matrix_cores"),
    [("gfx942", 64, 64, True), ("gfx950", 64, 160, True), ("gfx1030", 32, 64, False)],
)
def test_triton_is_told_of_the_real_chip(amd, arch, warp_size, kib, has_matrix_cores):
    amd(card(arch=arch))
    runtime = accel.get_platform().get_attn_backend(PAGED, "triton").device_runtime()
    target = runtime.target
    assert (target.backend, target.arch, target.warp_size) == ("hip", arch, warp_size)
    assert (target.shared_bytes >> 10, target.has_tensor_cores) == (kib, has_matrix_cores)
    assert runtime.current_stream() == 7 and not runtime.has_private_launcher


@interpreted
def test_the_kernels_are_right_with_an_mi300s_tiles():
    class Backend(triton.RocmTritonBackend):
        def device_runtime(self):
            return InterpreterRuntime(CPU, triton.target_for("gfx942", 4))

    def make(layout):
        spec = make_spec(layout, dtype=torch.float16, head_size=16)
        return Backend(spec, CPU, MI300X)

    check_dense(make("dense"), 1, 9, 40)
    check_paged(make("paged"), [1, 5], [90, 5])
    assert {"attend_dense", "attend_varlen"} <= set(LAUNCHED)

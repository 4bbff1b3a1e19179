"""The quick launch against the installed Triton's own, down to the call into its C module."""

import gc
from types import SimpleNamespace

import pytest
import torch

from accel.kernels import InterpreterRuntime
from accel_cuda.kernels.device_runtime import described_target
from tests.support import make_spec

triton = pytest.importorskip("triton")

from triton.backends.nvidia import driver as nvidia  # noqa: E402
from triton.compiler import CompiledKernel  # noqa: E402

from accel.kernels.triton import builder, launcher  # noqa: E402

ARGUMENTS = 4096, (1, 2, 3, 4), 0.5


@pytest.fixture
def gpu(monkeypatch):
    """Takes the place of Triton's C modules, and records what they are asked."""
    seen = SimpleNamespace(launches=[], unloaded=[])
    utils = SimpleNamespace(
        launch=lambda *arguments: seen.launches.append(arguments),
        load_binary=lambda *_: ("module", "function", 32, 0, 1024),
        unload_module=seen.unloaded.append,
        get_device_properties=lambda _: {"max_shared_mem": 1 << 20},
    )
    active = SimpleNamespace(
        utils=utils,
        launcher_cls=nvidia.CudaLauncher,
        get_current_device=lambda: 0,
        get_current_target=lambda: launcher.GPUTarget("cuda", 90, 32),
    )
    monkeypatch.setattr(type(triton.runtime.driver), "active", active)
    monkeypatch.setattr(nvidia, "compile_module_from_src", lambda **_: utils, raising=False)
    monkeypatch.setattr(nvidia, "library_dirs", list)
    if hasattr(nvidia, "annotate_arguments"):  # from 3.7 on, these two need the C module
        monkeypatch.setattr(nvidia, "annotate_arguments", lambda _: "annotations")
        monkeypatch.setattr(nvidia, "make_kernel_signature", lambda _: b"signature")
    for hook in ("launch_enter_hook", "launch_exit_hook"):
        monkeypatch.setattr(triton.knobs.runtime, hook, None)
    yield seen
    gc.collect()  # a kernel unloads itself through the driver


def small_kernel():
    runtime = InterpreterRuntime(torch.device("cpu"), described_target((9, 0)))
    traits = builder.KernelBuilder(make_spec("paged"), 16, runtime).traits
    build = launcher.KernelBuild(builder.write_cache, traits)
    compiled = launcher.compile_kernel(build, runtime.target)
    return CompiledKernel(compiled.src, compiled.metadata_group, compiled.hash)


def test_the_quick_launch_passes_what_tritons_own_does(gpu, monkeypatch):
    kernel = small_kernel()
    kernel[7, 1, 1](*ARGUMENTS, stream=99)
    monkeypatch.setattr(nvidia.CudaLauncher, "__call__", lambda *_: pytest.fail("the slow way"))
    launcher._starter(kernel)(7, 99, *ARGUMENTS)
    own, quick = gpu.launches
    assert quick == own


def test_a_kernel_stays_loaded_while_it_can_be_launched(gpu):
    start = launcher._starter(small_kernel())
    gc.collect()
    start(7, 99, *ARGUMENTS)
    assert gpu.launches and not gpu.unloaded


def test_an_unknown_triton_launches_its_own_way_and_says_so_once(gpu, monkeypatch, caplog):
    kernels = small_kernel(), small_kernel()
    monkeypatch.setattr(triton, "__version__", "3.60.0")
    for kernel in kernels:
        launcher._starter(kernel)(7, 99, *ARGUMENTS)
    assert len(gpu.launches) == 2
    assert ["Triton 3.60.0" in message for message in caplog.messages] == [True]


def test_products_and_sums_are_fused_whatever_tritons_default(monkeypatch):
    monkeypatch.setenv("TRITON_DEFAULT_FP_FUSION", "0")
    launcher.compile_kernel.cache_clear()
    assert small_kernel().metadata.enable_fp_fusion

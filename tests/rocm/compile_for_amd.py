"""The Triton kernels through AMD's compiler, which needs no GPU. `.ci/run rocm` runs this."""

import re

import pytest
import torch
from triton.compiler import CompiledKernel

import accel
from accel.kernels import InterpreterRuntime
from accel.kernels.triton import launcher
from accel.plugin import Machine, Package
from accel_rocm.triton import RocmTritonBackend, target_for
from tests.kernels.compile_features import build_form, each_form
from tests.support import make_spec

CPU = torch.device("cpu")
MI300X = Machine(platform="rocm", device_name="MI300X", packages=(Package("triton"),))
each_chip = pytest.mark.parametrize("arch", ["gfx942", "gfx950"])


@pytest.fixture
def loaded(monkeypatch):
    """The kernels that would reach the GPU."""
    kernels = []

    def load(build, runtime):
        kernels.append(launcher.compile_kernel(build, runtime.target))
        return lambda *_: None

    monkeypatch.setattr(launcher, "_load", load)
    return kernels


def backend_for(arch, layout, **fields):
    class Backend(RocmTritonBackend):
        def device_runtime(self):
            return InterpreterRuntime(CPU, target_for(arch, 304))

    spec = make_spec(layout, **{"dtype": torch.bfloat16, "head_size": 128} | fields)
    return Backend(spec, CPU, MI300X)


def assert_built(kernels, arch, names):
    assert {kernel.name for kernel in kernels} == set(names)
    for kernel in kernels:
        assert kernel.metadata.shared <= target_for(arch, 1).shared_bytes and kernel.asm["hsaco"]
        assert re.search(rf"amdgcn_target .*{arch}", kernel.asm["amdgcn"])
        assert ("v_mfma" in kernel.asm["amdgcn"]) == kernel.name.startswith("attend")


@each_chip
def test_every_kernel_of_a_paged_layer_and_its_scheduler(arch, loaded):
    backend = backend_for(arch, "paged", has_sinks=True)
    backend.warm_up()
    tensors = {"query_start_loc": (9,), "kv_lens": (8,), "block_tables": (8, 256)}
    backend.plan_on_device(
        accel.Capacity(sequences=8, tokens=64, max_query_len=64, max_kv_len=4096),
        **{name: torch.zeros(shape, dtype=torch.int32) for name, shape in tensors.items()},
    )
    names = "attend_varlen", "combine_varlen", "write_cache", "rank_sequences", "schedule"
    assert_built(loaded, arch, names)


@each_chip
def test_every_kernel_of_a_dense_layer(arch, loaded):
    backend_for(arch, "dense", dtype=torch.float16, head_size=64, softcap=30.0).warm_up()
    assert_built(loaded, arch, ["attend_dense", "combine_dense"])


def test_a_launch_goes_through_tritons_public_call(monkeypatch):
    """The private one that NVIDIA's launches use takes other arguments here."""
    launches = []

    def load_on_the_gpu(kernel):
        kernel._run = lambda *arguments: launches.append(arguments)

    monkeypatch.setattr(CompiledKernel, "_init_handles", load_on_the_gpu)
    monkeypatch.setattr(InterpreterRuntime, "as_current", lambda _: torch.device("cpu"))
    q, k = torch.zeros(1, 1, 4, 64).half(), torch.zeros(1, 9, 2, 64).half()
    backend_for("gfx942", "dense", dtype=torch.float16, head_size=64).run(q, k, k)
    (arguments,) = launches
    assert arguments[1:4] == (1, 1, 0) and arguments[9] == q.data_ptr()


@each_chip
@each_form
def test_caches_masks_and_biases(arch, name, monkeypatch):
    kernels = build_form(name, target_for(arch, 304), monkeypatch)
    assert_built(kernels, arch, [kernel.name for kernel in kernels])
    assert kernels[0].name.startswith("attend")

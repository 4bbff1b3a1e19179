"""TRITON_ATTN's kernels through Triton's real compiler, which needs no GPU either."""

import re
import subprocess
import sys

import pytest
import torch

from accel.errors import BuildError
from accel.kernels import InterpreterRuntime
from accel.kernels.triton.tiles import Phase, pairing_pays
from accel.kernels.triton.traits import KEY_MASK, NO_MASK
from accel.machine import DeviceCapability, Machine, Package
from accel_cuda.backends.triton import TritonBackend
from accel_cuda.kernels.device_runtime import described_target
from tests.support import make_spec

pytest.importorskip("triton")

from accel.kernels.triton import builder, launcher

CPU = torch.device("cpu")


def machine(capability):
    described = DeviceCapability(*divmod(capability, 10))
    return Machine(
        platform="cuda", device_name="GPU", capability=described, packages=(Package("triton"),)
    )


def compiled(capability, layout, kind, mask=NO_MASK, **fields):
    """What would be loaded, and its chip."""
    spec = make_spec(layout, **{"dtype": torch.bfloat16} | fields)
    target = described_target(divmod(capability, 10))
    choices = builder.KernelBuilder(spec, 16, InterpreterRuntime(CPU, target)).attention_choices(
        kind, mask, False
    )
    return launcher.compile_kernel(launcher.first_that_fits(choices, target), target), target


@pytest.mark.parametrize(
    ("capability", "layout", "kind", "mask", "head_size", "product"),
    [
        (90, "paged", Phase.DECODE, NO_MASK, 128, "mma.sync"),
        (90, "dense", Phase.LONG, KEY_MASK, 64, "wgmma"),
        (89, "packed", Phase.LONG, NO_MASK, 256, "mma.sync"),  # its first tile is too large
    ],
)
def test_usual_kernels_fit_and_copy_ahead(capability, layout, kind, mask, head_size, product):
    kernel, target = compiled(capability, layout, kind, mask, head_size=head_size)
    assert kernel.metadata.shared <= target.shared_bytes
    assert product in kernel.asm["ptx"] and "cp.async.cg" in kernel.asm["ptx"]


def test_two_long_tiles_share_an_sm_and_copy_ahead_through_descriptors():
    kernel, target = compiled(90, "dense", Phase.PAIRED, head_size=128, sparse_block=128)
    assert 2 * kernel.metadata.shared <= target.shared_bytes
    # A loop that Triton did not pipeline would have just the copies of one tile.
    assert kernel.asm["ptx"].count("cp.async.bulk.tensor") > 2


@pytest.mark.parametrize(
    ("waves", "is_even", "pays"),
    [(1, True, False), (2, True, True), (7, True, False), (31, True, True), (3, False, False)],
)
def test_tiles_are_paired_unless_the_last_wave_would_lose_more(waves, is_even, pays):
    target = described_target((9, 0))
    assert pairing_pays(waves * target.sms - 1, target, is_even) == pays


def test_float32_is_never_rounded_and_a_mask_is_read_an_element_at_a_time():
    kernel, _ = compiled(90, "dense", Phase.DECODE, "fp32", dtype=torch.float32, head_size=16)
    assert "tf32" not in kernel.asm["ptx"]
    assert set(re.findall(r"cp\.async\.ca.*?\], (0x\w+)", kernel.asm["ptx"])) == {"0x4"}


@pytest.fixture
def loaded(monkeypatch):
    """The builder that reach the GPU, on a target where each fits and none is run."""
    seen = []
    monkeypatch.setattr(launcher, "first_that_fits", lambda choices, _: next(iter(choices)))
    monkeypatch.setattr(launcher, "_load", lambda each, *_: seen.append(each) or (lambda *_: None))
    return seen


def test_after_a_warm_up_no_length_alignment_or_mask_compiles(loaded):
    spec = make_spec("dense", dtype=torch.bfloat16, has_mask=True, has_sinks=True, window=99)
    backend = TritonBackend(spec, CPU, machine(90))
    backend.warm_up()
    assert len(loaded) == 13
    for queries, keys in ((1, 1), (1, 5000), (16, 17), (300, 300)):
        q = torch.zeros(queries * 256 + 1, dtype=spec.dtype)[1:].view(1, queries, 4, 64)
        k, full = torch.zeros(1, keys, 2, 64, dtype=spec.dtype), torch.ones(queries, keys)
        for mask in (None, full[0] > 0, full > 0, full, full.half(), full.bfloat16()):
            backend.run(q, k, k, mask, sinks=torch.zeros(4))
    assert len(loaded) == 13


def test_a_kernel_that_cannot_fit_is_a_build_error():
    spec = make_spec("paged", dtype=torch.float16, head_size=16)
    tiny = described_target((9, 0))._replace(shared_bytes=64)
    choices = builder.KernelBuilder(spec, 16, InterpreterRuntime(CPU, tiny)).attention_choices(
        Phase.DECODE, NO_MASK, False
    )
    with pytest.raises(BuildError, match="shared memory"):
        launcher.first_that_fits(choices, tiny)


def test_the_backend_imports_without_triton():
    code = "import sys; sys.modules['triton'] = None; import accel_cuda.backends.triton"
    subprocess.run([sys.executable, "-c", code], check=True)

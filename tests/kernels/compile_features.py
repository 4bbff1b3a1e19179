"""Each feature's kernels through NVIDIA's compiler. `.ci/run triton` runs this."""

import pytest
import torch

from accel.kernels import InterpreterRuntime
from accel.kernels.triton import launcher
from accel.kernels.triton.builder import KernelBuilder
from accel.kernels.triton.tiles import Phase
from accel_cuda.kernels.device_runtime import described_target
from tests.backends.test_features import FORMS
from tests.support import make_spec

NAMES = "int8", "latent", "latent_top_k_fp8", "together", "dense_top_k", "blocks_of_128"
each_form = pytest.mark.parametrize("name", NAMES)


def build_form(name, target, monkeypatch):
    """A build that fits no tile into the chip's shared memory raises."""
    loaded = []
    monkeypatch.setattr(launcher, "_load", lambda build, _: loaded.append(build))
    layout, fields = FORMS[name]
    dtype = torch.bfloat16 if target.has_tensor_cores else torch.float16
    spec = make_spec(layout, **{"dtype": dtype, "num_heads": 32, "head_size": 128} | fields)
    builder = KernelBuilder(spec, 16, InterpreterRuntime(torch.device("cpu"), target))
    for phase in [Phase.PICKED] if spec.has_key_indices else [Phase.DECODE, Phase.PAIRED]:
        builder.attention(phase)
    if spec.sparse_block:
        builder.list_blocks()
    if layout == "paged":
        builder.write()
    return [launcher.compile_kernel(build, target) for build in loaded]


@each_form
@pytest.mark.parametrize("capability", [75, 80, 89, 90, 100], ids="sm{}".format)
def test_it_compiles_and_fits(name, capability, monkeypatch):
    target = described_target(divmod(capability, 10))
    if "latent" in name and capability == 75:
        pytest.skip("a latent head of 576 does not fit its 64 KiB")
    attention = build_form(name, target, monkeypatch)[0]
    assert attention.metadata.shared <= target.shared_bytes
    has_fp8 = "kv_dtype" in FORMS[name][1] and name != "int8" and capability >= 89
    assert ("e4m3x2" in attention.asm["ptx"]) == has_fp8

"""The stated orders, and the reasons that come with a choice."""

import dataclasses
import logging
import pkgutil
import time
from itertools import product

import pytest
import torch

import accel
from accel.attn.descriptor import BatchDescriptor, MaskKind
from accel.attn.dispatch.select import choose
from accel.errors import BuildError
from accel.utils import jit
from accel_cuda import BACKEND_NAMES
from accel_cuda.backends.flash import VLLM_BUILDS
from accel_cuda.device.packages import PROBES
from accel_cuda.platform import CudaPlatform
from tests.cuda.standins.nvml import Gpu
from tests.support import check_dense, check_paged, make_spec

PACKAGES = CudaPlatform.described_packages()
MACHINES = CudaPlatform.described_machines()


def spec_of(layout="dense", attn_type="encoder", **fields):
    return make_spec(layout, attn_type, **{"dtype": torch.bfloat16, "head_size": 128} | fields)


def verdict_on(device, spec, packages=PACKAGES, shape=None):
    machine = MACHINES[device]
    added = tuple(PACKAGES[name] for name in packages)
    machine = dataclasses.replace(machine, packages=machine.packages + added)
    return choose(spec, machine, CudaPlatform.attention_order(machine, spec, shape), shape)


def able(verdict):
    return " ".join(c.name.removesuffix("_ATTN") for c in verdict.candidates if not c.reasons)


WHISPER = spec_of("paged", "encoder_decoder", head_size=64, dtype=torch.float16)
PAGED = spec_of("paged", "decoder")


@pytest.mark.parametrize(
    ("device", "spec", "order"),
    [
        ("b200", spec_of(), "TRTLLM CUDNN FLASHINFER FLASH TRITON TORCH_SDPA"),
        ("b300", spec_of(), "TRTLLM CUDNN FLASHINFER FLASH TRITON TORCH_SDPA"),
        ("b200", spec_of(head_size=64), "CUDNN FLASHINFER FLASH TRITON TORCH_SDPA TRTLLM"),
        ("b200", spec_of(head_size=72), "CUDNN FLASH TRITON TORCH_SDPA"),
        ("b200", spec_of(head_size=192), "FLASH TRITON TORCH_SDPA"),
        ("b200", spec_of(has_mask=True), "CUDNN TRITON TORCH_SDPA"),
        ("b200", spec_of(window=64), "FLASH TRITON TORCH_SDPA CUDNN"),
        ("b200", spec_of(dtype=torch.float16), "TRTLLM CUDNN FLASHINFER FLASH TRITON TORCH_SDPA"),
        ("b200", WHISPER, "TRTLLM FLASHINFER FLASH AMPERE TRITON TORCH_SDPA"),
        ("rtx5090", spec_of(), "CUDNN FLASHINFER FLASH TRITON TORCH_SDPA"),
        ("rtx5090", WHISPER, "FLASHINFER FLASH AMPERE TRITON TORCH_SDPA"),
        ("h100", spec_of(), "HOPPER FLASH FLASHINFER CUDNN TRITON TORCH_SDPA"),
        ("h100", spec_of(head_size=256), "HOPPER FLASH FLASHINFER CUDNN TRITON TORCH_SDPA"),
        ("h100", spec_of(requires_grad=True), "FLASH CUDNN TORCH_SDPA"),
        ("a100", spec_of(), "FLASH FLASHINFER CUDNN TRITON TORCH_SDPA"),
        ("a100", spec_of(head_size=256), "FLASH FLASHINFER TRITON TORCH_SDPA"),
        ("l40s", PAGED, "FLASHINFER FLASH AMPERE TRITON TORCH_SDPA"),
        (
            "l40s",
            dataclasses.replace(PAGED, block_size=16),
            "FLASHINFER FLASH AMPERE TRITON TORCH_SDPA",
        ),
        (
            "l40s",
            dataclasses.replace(PAGED, block_size=256),
            "FLASHINFER FLASH AMPERE TRITON TORCH_SDPA",
        ),
        ("t4", WHISPER, "FLASHINFER TRITON TORCH_SDPA"),
        ("t4", PAGED, "TRITON TORCH_SDPA"),
    ],
    ids=str,
)
def test_the_stated_order(device, spec, order):
    assert able(verdict_on(device, spec)) == order


def test_a_growing_dense_cache_avoids_cudnn():
    spec = spec_of(attn_type="decoder")
    assert verdict_on("b200", spec, ["triton"], BatchDescriptor(1, 512, 512)).chosen == "CUDNN_ATTN"
    assert verdict_on("b200", spec, ["triton"], BatchDescriptor(1, 1, 512)).chosen == "TRITON_ATTN"


@pytest.mark.parametrize("device", MACHINES)
@pytest.mark.parametrize("attn_type", ["decoder", "encoder", "encoder_decoder"])
@pytest.mark.parametrize("mask", MaskKind)
def test_one_query_never_goes_to_cudnn(device, attn_type, mask):
    spec = spec_of(attn_type=attn_type, head_size=64, has_mask=mask is not MaskKind.NONE)
    assert verdict_on(device, spec, [], BatchDescriptor(2, 1, 512, mask)).chosen == "TORCH_SDPA"


@pytest.mark.parametrize("layout", ["dense", "packed"])
@pytest.mark.parametrize(
    ("fields", "reason"),
    [({"window": 1024}, "does not support windows"), ({"dtype": torch.float16}, "not float16")],
)
def test_trtllm_has_fewer_kernels_outside_a_cache(nvidia, layout, fields, reason):
    platform = nvidia((10, 0), "flashinfer")
    with pytest.raises(accel.UnsupportedError, match=reason):
        platform.get_attn_backend(spec_of(layout, "decoder", **fields), "TRTLLM_ATTN")
    assert platform.explain(spec_of("paged", "decoder", **fields)).chosen == "TRTLLM_ATTN"


@pytest.mark.parametrize("capability", [(9, 0), (10, 0)])
def test_flashattention_4_reads_a_cache_for_heads_in_steps_of_16(nvidia, capability):
    platform = nvidia(capability, "flash-attn-4")
    check_dense(platform.get_attn_backend(spec_of(head_size=72), "FLASH_ATTN"), 1, 3, 5)
    check_paged(platform.get_attn_backend(spec_of("paged", head_size=80), "FLASH_ATTN"), [3], [5])
    with pytest.raises(accel.UnsupportedError, match=r"head size of 16, 32, .* not 72"):
        platform.get_attn_backend(spec_of("paged", head_size=72), "FLASH_ATTN")


@pytest.mark.parametrize(("batch", "heads"), [(66_000, 1), (1, 66_000)])
def test_a_call_past_flashattentions_grid_goes_elsewhere(nvidia, batch, heads):
    platform = nvidia((8, 0), "flash-attn-2")
    spec = spec_of(num_heads=heads, num_kv_heads=1, head_size=8)
    q, k = (torch.ones(batch, 2, count, 8, dtype=spec.dtype) for count in (heads, 1))
    assert torch.equal(platform.get_attn_backend(spec).run(q, k, k), q)
    with pytest.raises(accel.UnsupportedError, match="up to 65535"):
        platform.get_attn_backend(spec, "FLASH_ATTN").run(q, k, k)


def test_a_capacity_goes_to_a_backend_that_can_be_captured():
    shape = BatchDescriptor(4, 1, 2048, has_capacity=True)
    assert verdict_on("b200", WHISPER, shape=shape).chosen == "TRTLLM_ATTN"
    packed = spec_of("packed", head_size=72)
    assert verdict_on("b200", packed, ["triton"], shape).chosen == "TRITON_ATTN"


@pytest.mark.parametrize("device", MACHINES)
def test_every_machine_lists_every_backend_and_serves_every_spec(device):
    ours = {*BACKEND_NAMES, "TORCH_SDPA", "REFERENCE"}
    for layout, size, dtype, packages in product(
        ("dense", "packed", "paged"),
        (20, 128, 640),
        (torch.bfloat16, torch.float64),
        ((), PACKAGES),
    ):
        verdict = verdict_on(device, spec_of(layout, head_size=size, dtype=dtype), packages)
        assert sorted(c.name for c in verdict.candidates) == sorted(ours)
        assert verdict.chosen and not verdict.chosen.startswith(("SAGE", "REFERENCE"))
        assert "HUB" not in verdict.chosen


def test_the_packages_that_can_be_described_are_those_that_are_probed():
    assert PACKAGES.keys() == {*PROBES, *VLLM_BUILDS, "cudnn"}


@pytest.mark.parametrize(
    ("name", "capability", "is_allowed"),
    [("Tesla T4", (7, 5), False), ("Quadro RTX 5000", (7, 5), False), ("Tesla A100", (8, 0), True)],
)
def test_a_cards_name_never_matters(nvidia, name, capability, is_allowed):
    platform = nvidia(capability, "flash-attn-2", name=name)
    assert (platform.explain(spec_of(dtype=torch.float16)).chosen == "FLASH_ATTN") == is_allowed


@pytest.mark.parametrize(
    ("capability", "package"),
    [*product([(10, 0), (10, 3), (11, 0), (12, 0)], ["flash-attn-3"]), ((11, 0), "flash-attn-2")],
)
def test_flashattention_without_kernels_for_the_card_is_refused(nvidia, capability, package):
    platform = nvidia(capability, package)
    assert "FLASH" not in able(platform.explain(spec_of()))
    reason = f"{package} has no kernels for Blackwell, compute capability {capability[0]}"
    with pytest.raises(accel.UnsupportedError, match=f"flash-attn-4 is absent .*{reason}"):
        platform.get_attn_backend(spec_of(), "FLASH_ATTN")


@pytest.mark.parametrize(
    ("capability", "version"), [((8, 0), 2), ((9, 0), 3), ((10, 0), 4), ((12, 0), 4)]
)
def test_flashattentions_version_suits_the_card(nvidia, capability, version):
    platform = nvidia(capability, "flash-attn-2", "flash-attn-3", "flash-attn-4")
    check_dense(platform.get_attn_backend(spec_of(), "FLASH_ATTN"), 1, 3, 5)
    assert set(platform.runtime.calls) == {f"flash {version}"}


@pytest.mark.parametrize(
    ("name", "capability", "reason"),
    [
        ("TRTLLM_ATTN", (12, 0), "needs compute capability 10.x, not 12.0"),
        ("SAGE_ATTN", (8, 7), "8.0, 8.6, 8.9, 9.0, 12.0 or 12.1, not 8.7"),
        ("SAGE_ATTN_3", (10, 0), "needs compute capability 12.0 or 12.1, not 10.0"),
        ("CUDNN_ATTN", (7, 5), "capability 8.0 or later, not 7.5"),
        ("FLASHINFER_ATTN", (7, 0), "7.5 or 8.0 or later, not 7.0"),
        ("FLASHINFER_ATTN", (7, 5), "takes dtype float16, not bfloat16"),
        ("FLASH_ATTN_3_HUB", (8, 0), "needs compute capability 9.x, not 8.0"),
    ],
)
def test_a_refusal_names_the_cards_that_would_do(nvidia, name, capability, reason):
    platform = nvidia(capability, "flashinfer", "sageattention", "kernels")
    with pytest.raises(accel.UnsupportedError, match=reason):
        platform.get_attn_backend(spec_of(), name)


@pytest.mark.parametrize(
    ("field", "word"),
    [
        ({"window": 8}, "windows"),
        ({"has_sinks": True}, "sinks"),
        ({"return_lse": True}, "return_lse"),
    ],
)
def test_sage_refuses_what_its_function_would_ignore(nvidia, monkeypatch, field, word):
    platform, spec = nvidia((9, 0), "sageattention"), spec_of(attn_type="decoder", **field)
    with pytest.raises(accel.UnsupportedError, match=f"does not support {word}"):
        platform.get_attn_backend(spec, "SAGE_ATTN")
    monkeypatch.setenv("ACCEL_ATTENTION_BACKEND", "sage")
    verdict = platform.explain(spec)
    assert (verdict.chosen, verdict.candidates[0].reasons) == (None, (f"does not support {word}",))


@pytest.mark.parametrize(
    ("capability", "cudnn", "largest"),
    [
        ((7, 5), (9, 19, 0), 0),
        ((8, 0), (9, 19, 0), 128),
        ((9, 0), (9, 1, 0), 128),
        ((9, 0), (9, 19, 0), 256),
        ((10, 0), (9, 4, 1), 0),
        ((10, 0), (9, 5, 0), 128),
        ((10, 0), (9, 23, 0), 256),
        ((12, 0), (9, 23, 0), 128),
    ],
)
def test_cudnns_head_sizes_follow_the_card_and_the_version(nvidia, capability, cudnn, largest):
    platform = nvidia(capability, cudnn=cudnn)
    sizes = 8, 20, 128, 136, 256, 264
    taken = [size for size in sizes if "CUDNN" in able(platform.explain(spec_of(head_size=size)))]
    assert taken == [size for size in sizes if size <= largest and size != 20]


@pytest.mark.parametrize(
    ("capability", "cudnn", "notice"),
    [
        ((10, 9), (9, 19, 0), "compute capability 10.9"),
        ((10, 7), (9, 19, 0), None),
        ((10, 0), (9, 4, 1), "cuDNN 9.4.1 has no attention for Blackwell"),
        ((12, 1), (9, 19, 0), None),
        ((9, 0), (9, 1, 0), None),
    ],
)
def test_notices_on_blackwell_come_once(nvidia, caplog, capability, cudnn, notice):
    platform = nvidia(capability, cudnn=cudnn)
    for _ in range(2):
        platform.get_attn_backend(spec_of())
    assert [notice in message for message in caplog.messages] == ([True] if notice else [])


@pytest.mark.parametrize(
    ("capability", "head_size", "allow_trtllm", "name"),
    [
        ((10, 0), 128, True, "TRTLLM_ATTN"),
        ((10, 0), 0, True, "TRTLLM_ATTN"),
        ((10, 0), 128, False, "CUDNN_ATTN"),
        ((10, 3), 64, True, "CUDNN_ATTN"),
        ((10, 0), 256, True, "FLASHINFER_ATTN"),
        ((12, 0), 128, True, "CUDNN_ATTN"),
        ((8, 9), -1, True, "FLASH_ATTN"),
        ((8, 0), 20, True, "TORCH_SDPA"),
    ],
)
def test_the_diffusion_class_imports_and_runs(nvidia, capability, head_size, allow_trtllm, name):
    platform = nvidia(capability, "flashinfer", "flash-attn-2")
    cls = pkgutil.resolve_name(
        platform.get_diffusion_attn_backend_cls(None, head_size, allow_trtllm)
    )
    assert cls.name == name
    spec = spec_of(head_size=head_size if head_size > 0 else 128)
    check_dense(cls(spec, platform.get_torch_device(), platform.get_machine()), 1, 3, 5)


def test_each_of_mixed_cards_gets_its_own_choice(nvidia, plug_in, monkeypatch):
    platform = nvidia((8, 0), "flashinfer", "flash-attn-2")
    plug_in(Gpu(capability=(8, 0), uuid="GPU-a"), Gpu(capability=(10, 0), uuid="GPU-b"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-b,GPU-a")
    names = [platform.get_attn_backend(spec_of(), device=index).name for index in (0, 1)]
    assert names == ["TRTLLM_ATTN", "FLASH_ATTN"]


def test_each_layer_of_a_model_gets_its_own_choice(nvidia):
    platform = nvidia((8, 0), "flashinfer")
    for size, name in ((256, "FLASHINFER_ATTN"), (512, "TORCH_SDPA")):
        spec = spec_of("paged", "decoder", num_heads=28, num_kv_heads=4, head_size=size)
        backend = platform.get_attn_backend(spec)
        assert backend.name == name
        check_paged(backend, [5, 1], [21, 3])


def test_each_choice_is_logged_once_with_why_better_ones_lost(nvidia, caplog):
    platform = nvidia((10, 0), "flashinfer")
    with caplog.at_level(logging.INFO, "accel"):
        for spec in (spec_of(head_size=72), PAGED) * 2:
            platform.get_attn_backend(spec)
    encoder, decoder = caplog.messages
    assert "CUDNN_ATTN for dense encoder" in encoder and "TRTLLM_ATTN for paged" in decoder
    assert "TRTLLM_ATTN: takes a head size of 64, 128 or 256, not 72" in encoder


def test_only_a_name_brings_flashattention_2s_large_blocks(nvidia):
    platform = nvidia((8, 0), "flash-attn-2")
    assert platform.get_attn_backend(PAGED).block_size == 16
    assert platform.get_attn_backend(PAGED, "FLASH_ATTN").block_size == 256


def test_a_forced_backends_block_size_is_that_of_the_version_that_runs(nvidia, monkeypatch):
    platform = nvidia((10, 0), "flash-attn-2", "flash-attn-4")
    monkeypatch.setenv("ACCEL_ATTENTION_BACKEND", "FLASH_ATTN")
    sizes = [platform.get_block_size([spec_of("paged", head_size=size)]) for size in (80, 72)]
    assert sizes == [16, 256]


COMPILED = pytest.mark.parametrize(
    ("capability", "package", "name"),
    [
        ((8, 0), "flashinfer", "FLASHINFER_ATTN"),
        ((10, 0), "flashinfer", "TRTLLM_ATTN"),
        ((10, 0), "flash-attn-4", "FLASH_ATTN"),
    ],
)


@COMPILED
def test_a_slow_build_is_announced_and_paid_in_the_warm_up(
    nvidia, monkeypatch, caplog, capability, package, name
):
    def compile_once():
        deadline = time.monotonic() + 5
        while not caplog.messages and time.monotonic() < deadline:
            time.sleep(0.01)

    platform = nvidia(capability, package)
    monkeypatch.setattr(jit, "MOMENT_SECONDS", 0.01)
    platform.runtime.compile = compile_once
    backend = platform.get_attn_backend(PAGED, name)
    assert not caplog.messages
    backend.warm_up()
    assert "is compiling" in caplog.messages[0]
    caplog.clear()
    platform.runtime.compile = lambda: time.sleep(0.05)
    check_paged(backend, [5, 1], [21, 3])
    assert not caplog.messages


@COMPILED
def test_an_unbuildable_backend_is_skipped_with_its_reason(
    nvidia, caplog, capability, package, name
):
    def no_compiler():
        raise RuntimeError(f"no nvcc for {name}")

    platform = nvidia(capability, package)
    platform.runtime.compile = no_compiler
    with pytest.raises(BuildError, match="no nvcc"):
        check_paged(platform.get_attn_backend(PAGED, name), [5], [21])
    check_paged(platform.get_attn_backend(PAGED), [5], [21])
    assert any(f"skips {name}" in text and "no nvcc" in text for text in caplog.messages)


def test_an_absent_package_is_not_said_to_lack_what_it_has():
    spec = spec_of("paged", "decoder", kv_dtype=torch.float8_e4m3fn)
    order = CudaPlatform.attention_order(MACHINES["a100"], spec)
    reasons = {c.name: c.reasons for c in choose(spec, MACHINES["a100"], order).candidates}
    assert reasons["FLASHINFER_ATTN"] == ("flashinfer is absent",)

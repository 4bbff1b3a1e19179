"""The keywords and general methods that callers know from vLLM and vLLM-Omni."""

import json
import mmap
import os
import pkgutil
import subprocess
import sys

import pytest
import torch

import accel
from accel.plugin import CpuPlatform


class Older(CpuPlatform):
    """A plugin that has never heard of the keywords, and has its own word for the argument."""

    name = "older"

    def get_device_count(self):
        return 2

    def get_torch_device(self, which=None):
        return torch.device("cpu", self.device_index(which))

    def get_device_name(self, device=None):
        return f"card {self.device_index(device)}"

    def get_device_capability(self, device=None):
        return accel.DeviceCapability(*[(8, 9), (10, 3)][self.device_index(device)])


@pytest.fixture
def cpu():
    return accel.get_platform("cpu")


def test_every_override_takes_the_upstream_keywords():
    platform = Older()
    assert platform.get_torch_device(local_rank=1) == torch.device("cpu", 1)
    assert platform.get_device_name(device_id=1) == platform.get_device_name(device=1) == "card 1"
    assert platform.get_device_capability(device_id=1) == (10, 3)
    assert platform.get_device_total_memory(device_id=0) == platform.get_device_memory()[1]
    for call in (
        lambda: platform.get_device_name(0, device_id=1),
        lambda: platform.get_device_name(device=0, device_id=1),
        lambda: platform.get_device_name(device_id=2),
    ):
        with pytest.raises(accel.InvalidInputError, match=r"not both|does not exist"):
            call()


def test_capabilities_are_pairs_or_numbers(cpu):
    platform = Older()
    wanted = (80, (8, 9), 90, (9, 0))
    assert [platform.has_device_capability(x) for x in wanted] == [True, True, False, False]
    assert platform.has_device_capability(103, device_id=1)
    assert [platform.is_device_capability_family(x, 1) for x in (100, 120)] == [True, False]
    assert not cpu.has_device_capability(0) and not cpu.is_device_capability_family(0)
    with pytest.raises(accel.InvalidInputError, match="capability"):
        platform.has_device_capability("8.0")


def test_the_cpus_answers(cpu):
    assert Older().is_out_of_tree() and not cpu.is_out_of_tree()
    assert not (cpu.is_rocm() or cpu.is_xpu() or cpu.is_mps() or cpu.is_musa())
    assert cpu.num_compute_units() == torch.get_num_threads()
    assert cpu.supported_dtypes == [torch.bfloat16, torch.float16, torch.float32]
    assert not cpu.supports_fp8() and cpu.fp8_dtype() is torch.float8_e4m3fn
    assert not (cpu.is_pin_memory_available() or cpu.is_current_stream_capturing())
    assert cpu.get_device_uuid() is cpu.get_graph_wrapper_cls() is None
    assert pkgutil.resolve_name(cpu.get_profiler_cls()) is torch.profiler.profile
    assert cpu.device_id_to_physical_device_id(0) == cpu.memory_reserved() == 0
    with mmap.mmap(-1, 64 << 20) as fresh:  # the allocator might reuse resident memory
        before = cpu.get_current_memory_usage()
        fresh[:: mmap.PAGESIZE] = bytes(len(fresh) // mmap.PAGESIZE)
        assert cpu.get_current_memory_usage() - before > len(fresh) // 2
    with pytest.raises(accel.UnsupportedError, match="no variable"):
        cpu.set_device_control_env_var(0)


def test_a_seed_repeats_the_draws(cpu):
    draws = [(cpu.manual_seed_all(seed), torch.rand(1).item())[1] for seed in (3, 4, 3)]
    assert draws[0] == draws[2] != draws[1]


def test_autocast(cpu):
    x, context = torch.ones(2, 2), cpu.create_autocast_context
    with context(device_type="cpu", dtype=torch.float16, enabled=False):
        assert (x @ x).dtype is torch.float32
    with context(device_type="cpu", dtype=torch.bfloat16):
        assert (x @ x).dtype is torch.bfloat16
    with pytest.raises(accel.UnsupportedError, match="no autocast"):
        context(device_type="abacus", dtype=torch.bfloat16)


def test_backends_for_vision_and_diffusion_are_checked(cpu):
    assert cpu.get_vit_attn_backend(80, torch.float64) == "TORCH_SDPA"
    assert cpu.get_vit_attn_backend(80, torch.float32, "reference") == "REFERENCE"
    assert cpu.validate_diffusion_attn_backend("torch-sdpa") is None
    for check in (
        cpu.validate_diffusion_attn_backend,
        lambda name: cpu.get_vit_attn_backend(80, torch.float32, name),
    ):
        with pytest.raises(accel.UnsupportedError, match="FLASH_ATTN is not available"):
            check("FLASH_ATTN")


@pytest.mark.parametrize(
    ("name", "variable", "index", "has_fp8"),
    [("npu", "ASCEND_RT_VISIBLE_DEVICES", 0, False), ("hpu", "HABANA_VISIBLE_MODULES", 1, True)],
)
def test_the_defaults_answer_for_other_vendors(name, variable, index, has_fp8):
    program = """
import json, os, accel
p = accel.get_platform()
p.get_torch_device(local_rank=0), p.manual_seed_all(1), p.get_device_uuid(device_id=0)
p.num_compute_units(), p.memory_reserved(), p.get_current_memory_usage(), p.get_graph_wrapper_cls()
facts = [p.device_id_to_physical_device_id(0), p.supports_fp8(), len(p.supported_dtypes)]
p.set_device_control_env_var(3)
facts += [p.is_current_stream_capturing(), p.is_integrated_gpu()]
facts += [os.environ[p.device_control_env_var]]
print(json.dumps(facts))
"""
    variables = os.environ | {"ACCEL_SIMULATE": name, variable: str(index)}
    printed = subprocess.check_output([sys.executable, "-c", program], env=variables)
    assert json.loads(printed) == [index, has_fp8, 3, False, False, "3"]

import psutil
import pytest
import torch

import accel
from accel.utils import host as host_module
from tests.support import make_spec

CPU = accel.get_platform("cpu")
GIB = 1 << 30


def test_the_facts_of_a_cpu():
    assert (CPU.name, CPU.dist_backend, CPU.get_device_count()) == ("cpu", "gloo", 1)
    assert (CPU.is_cpu(), CPU.is_cuda(), CPU.is_npu(), CPU.is_hpu()) == (True, False, False, False)
    assert {CPU.get_torch_device(x) for x in (None, 0, "cpu", "cpu:0")} == {torch.device("cpu")}
    assert CPU.get_device_name() and CPU.is_fully_connected([0]) and CPU.supports_float64()
    assert CPU.get_device_capability() is CPU.get_device_version() is None
    assert not (CPU.has_flash_attn_package() or CPU.supports_diffusion_dense_flash_attention())
    assert 0 < CPU.get_free_memory() <= CPU.get_device_total_memory()
    assert CPU.record_device_event().query()


@pytest.mark.parametrize("device", [1, -1, 0.0, "cuda:0", "cpu:1", "nonsense"])
def test_every_query_refuses_a_device_that_is_not_there(device):
    for query in (
        CPU.get_torch_device,
        CPU.set_device,
        CPU.get_device_name,
        CPU.get_device_capability,
        CPU.get_device_version,
        CPU.get_free_memory,
        CPU.synchronize,
        CPU.record_device_event,
        CPU.is_fully_connected,
        lambda device: CPU.is_fully_connected([device]),
        lambda device: CPU.get_attn_backend(make_spec("dense"), device=device),
    ):
        with pytest.raises(accel.InvalidInputError, match="device"):
            query(device)


@pytest.mark.parametrize("controller", ["", "memory"], ids=["cgroup2", "cgroup1"])
@pytest.mark.parametrize("group", ["", "jobs", "jobs/mine"])
@pytest.mark.parametrize(
    ("limit", "expected"), [(8 * GIB, (3, 8)), ("max", (40, 64)), (2**63 - 4096, (40, 64))]
)
def test_memory_respects_a_groups_limit(monkeypatch, tmp_path, controller, group, limit, expected):
    host = psutil.virtual_memory()._replace(available=40 * GIB, total=64 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    monkeypatch.setattr(host_module, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host_module, "OWN_CGROUPS", own := tmp_path / "own")
    own.write_text(f"3:cpu:/other\n0:{controller}:/jobs/mine\n")
    (folder := tmp_path / controller / group).mkdir(parents=True, exist_ok=True)
    *names, counter = host_module.CGROUP_FILES[controller]
    texts = limit, 6 * GIB, f"anon 5\n{counter} {GIB}"
    for name, text in zip((*names, "memory.stat"), texts, strict=True):
        (folder / name).write_text(f"{text}\n")
    assert CPU.get_device_memory() == tuple(size * GIB for size in expected)

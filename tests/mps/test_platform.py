"""The real platform, over a stand-in for `torch.mps`."""

from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import accel
import accel_mps
from accel.platform.detection import find, platform_of
from accel.plugin import to_device
from tests.support import make_spec, random_cache, random_inputs
from tests.torch_devices import GIB, check_attention, detecting_anew, stand_in  # noqa: F401


class Event:
    def record(self):
        self.is_recorded = True


@pytest.fixture
def mac(monkeypatch):
    state = SimpleNamespace(is_built=True, is_available=True, calls=[])
    monkeypatch.setattr(accel_mps, "_is_apple_silicon", lambda: True)
    monkeypatch.setattr(torch.mps, "Event", Event)
    stand_in(
        monkeypatch,
        torch.backends.mps,
        is_built=lambda: state.is_built,
        is_available=lambda: state.is_available,
        get_name=lambda: "Apple M4",
        get_core_count=lambda: 10,
    )
    stand_in(
        monkeypatch,
        torch.mps,
        recommended_max_memory=lambda: 12 * GIB,
        driver_allocated_memory=lambda: 2 * GIB,
        current_allocated_memory=lambda: GIB,
        synchronize=lambda: state.calls.append("synchronize"),
        empty_cache=lambda: state.calls.append("empty_cache"),
    )
    return state


def test_queries(mac):
    platform = accel.get_platform()
    assert platform.is_mps() and platform_of(torch.device("mps", 0)) is platform
    assert platform.get_torch_device(local_rank=0) == torch.device("mps", 0)
    assert (platform.get_device_name("mps"), platform.num_compute_units()) == ("Apple M4", 10)
    assert (platform.get_current_memory_usage(), platform.memory_reserved()) == (GIB, 2 * GIB)
    assert platform.is_integrated_gpu() and platform.is_fully_connected()
    assert not platform.supports_float64() and not platform.is_pin_memory_available()
    assert platform.device_control_env_var is platform.get_graph_wrapper_cls() is None
    platform.synchronize(), platform.empty_cache()
    assert mac.calls == ["synchronize", "empty_cache"]
    assert platform.record_device_event().is_recorded
    with pytest.raises(accel.InvalidInputError, match="device 1 does not exist"):
        platform.set_device(1)


@pytest.mark.parametrize(("available", "free"), [(20, 10), (3, 3)])
def test_no_more_is_free_than_the_host_has(mac, monkeypatch, available, free):
    host = SimpleNamespace(available=available * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host)
    assert accel.get_platform().get_device_memory() == (free * GIB, 12 * GIB)


def test_a_gpu_that_torch_cannot_use_is_an_error_with_its_cause(mac, monkeypatch):
    def empty(*_, **__):
        raise RuntimeError("The MPS backend is supported on MacOS 14.0+")

    mac.is_available = False
    monkeypatch.setattr(torch, "empty", empty)
    with pytest.raises(accel.PlatformError, match=r"MacOS 14.0\+.*ACCEL_PLATFORM=cpu"):
        accel.get_platform()


def test_another_build_of_torch_is_named_as_the_reason(mac):
    mac.is_available = mac.is_built = False
    assert accel.get_platform().is_cpu() and "built without MPS" in find("mps").reason


@pytest.mark.parametrize("name", ["TORCH_SDPA", "REFERENCE"])
def test_attention(mac, name):
    check_attention(accel.get_platform(), name)


def test_the_fallback_makes_no_float64_tensor(mac):
    class Dtypes(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            seen.update(x.dtype for x in tree_leaves((args, result)) if torch.is_tensor(x))
            return result

    platform, seen = accel.get_platform(), set()
    machine, spec = platform.get_machine(), make_spec("paged", has_sinks=True, softcap=2.0)
    backend = platform.attention_order(machine)[0](spec, torch.device("cpu"), machine)
    cache, (q, k, v, sinks) = random_cache(backend, 3), random_inputs(backend, (4,), (4,))
    batch = accel.Batch(query_lens=[1, 3], kv_lens=[20, 3], block_tables=[[0, 1], [2]])
    with Dtypes():
        backend.plan(batch).run(q, k, v, cache, sinks=sinks)
    assert torch.float32 in seen and torch.float64 not in seen


def test_an_upload_pins_no_memory(mac, monkeypatch):
    device = accel.get_platform().get_torch_device()
    monkeypatch.setattr(torch.Tensor, "pin_memory", None)
    monkeypatch.setattr(torch.Tensor, "to", lambda _, device, non_blocking: (device, non_blocking))
    assert to_device(np.arange(2), device) == (device, False)

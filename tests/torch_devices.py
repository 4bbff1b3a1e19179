"""Stand-ins for `torch.cuda`, `torch.xpu` and `torch.mps`, under the real signatures."""

import inspect
from types import SimpleNamespace

import pytest
import torch

import accel
from accel.platform import detection
from tests.support import check_dense, check_packed, check_paged, make_spec

GIB = 1 << 30


@pytest.fixture(autouse=True)
def detecting_anew(monkeypatch):
    def forget():
        for function in (detection.find, detection._detect, detection._load):
            function.cache_clear()

    for vendor in ("HIP", "CUDA", "ROCR"):
        monkeypatch.setenv(f"{vendor}_VISIBLE_DEVICES", "")  # so that the test's end restores it
        monkeypatch.delenv(f"{vendor}_VISIBLE_DEVICES")
    monkeypatch.setattr(torch.version, "cuda", None)
    forget()
    yield
    forget()


def stand_in(patch, module, **functions):
    """Each function must exist in torch, and each call must bind to its signature there."""

    def bound(signature, function):
        def call(*arguments, **options):
            return function(*signature.bind(*arguments, **options).args)

        call.__signature__ = signature
        return call

    for name, function in functions.items():
        patch.setattr(module, name, bound(inspect.signature(getattr(module, name)), function))


def plug_in(patch, module, cards):
    """`cards` holds each device's properties. Device `i` has `i + 1` GiB free."""
    state = SimpleNamespace(current=0, is_started=False, is_capturing=False, calls=[])

    def card(device):
        state.is_started = True
        return cards[getattr(device, "index", device)]

    def set_device(index):
        state.is_started, state.current = True, index

    def current_stream(device):
        event = SimpleNamespace(card=card(device))
        return SimpleNamespace(record_event=lambda: event, cuda_stream=7, sycl_queue=8)

    stand_in(
        patch,
        module,
        is_available=lambda: bool(cards),
        device_count=lambda: len(cards),
        is_initialized=lambda: state.is_started,
        current_device=lambda: state.current,
        set_device=set_device,
        get_device_properties=card,
        get_device_name=lambda device: card(device).name,
        mem_get_info=lambda index: ((index + 1) * GIB, card(index).total_memory),
        memory_allocated=lambda device: 100 + device.index,
        memory_reserved=lambda device: 200 + device.index,
        can_device_access_peer=lambda first, second: {first, second} == {0, 1},
        current_stream=current_stream,
        is_current_stream_capturing=lambda: state.is_capturing,
        is_bf16_supported=lambda: True,
        manual_seed_all=lambda seed: state.calls.append(("seed", seed)),
        synchronize=lambda index: state.calls.append(("synchronize", index)),
        empty_cache=lambda: state.calls.append(("empty_cache",)),
    )
    return state


def check_queries(platform, state, cards):
    """Of a `TorchDevicePlatform` with three cards."""
    kind = platform.device_type
    assert platform.get_device_count() == 3
    assert platform.get_torch_device() == torch.device(kind, 0) and not state.is_started
    platform.set_device(f"{kind}:2")
    assert platform.get_torch_device() == torch.device(kind, 2)
    assert platform.get_torch_device(local_rank=1) == torch.device(kind, 1)
    assert platform.get_device_name(device_id=1) == cards[1].name
    assert platform.get_device_uuid() == cards[2].uuid
    assert platform.get_device_memory() == (3 * GIB, cards[2].total_memory)
    assert (platform.get_current_memory_usage(1), platform.memory_reserved()) == (101, 202)
    assert platform.is_fully_connected([0, 1]) and not platform.is_fully_connected()
    assert platform.record_device_event(1).card is cards[1]
    platform.synchronize(), platform.empty_cache(), platform.manual_seed_all(5)
    assert state.calls == [("synchronize", 2), ("empty_cache",), ("seed", 5)]
    state.is_capturing = True
    assert platform.is_current_stream_capturing() and platform.is_pin_memory_available()
    assert platform.get_device_capability() is None and not platform.has_device_capability(0)
    assert not platform.is_cuda() and not platform.is_out_of_tree()
    with pytest.raises(accel.InvalidInputError, match="device 3 does not exist"):
        platform.get_device_name(3)


def check_attention(platform, name):
    """The platform's own class of this name, with its tensors on the CPU."""
    machine = platform.get_machine()
    cls = next(each for each in platform.attention_order(machine) if each.name == name)

    def make(layout):
        spec = make_spec(layout, dtype=torch.float16, head_size=16, window=9, has_sinks=True)
        return cls(spec, torch.device("cpu"), machine)

    check_dense(make("dense"), 1, 5, 20)
    check_packed(make("packed"), [3, 0, 6], [20, 4, 2])
    check_paged(make("paged"), [1, 6], [30, 6])
    return make

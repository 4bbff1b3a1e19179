"""The device queries, streams and events of `torch.npu`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise, takewhile
from typing import Any

from accel_npu.standin import device as simulated
from accel_npu.standin.meter import logged
from accel_npu.standin.operator import require

MEMORY = 8 << 30  # small, since a cache that is sized from it takes the host's memory


class Stream:
    @logged
    def __init__(self, device: Any = None, priority: int = 0) -> None:
        simulated.current().is_started = True

    @logged
    def synchronize(self) -> None:
        synchronize()

    @logged
    def wait_stream(self, stream: "Stream") -> None:
        machine = simulated.current()
        if stream is machine.replaying:
            machine.after_replay.append(self)
        if stream is machine.racing and self is current_stream():
            machine.racing = None


class Event:
    """Work on the CPU is done when its call returns."""

    @logged
    def __init__(self) -> None:
        simulated.current().is_started = True

    @logged
    def record(self, stream: Stream | None = None) -> None:
        pass

    @logged
    def query(self) -> bool:
        return True

    @logged
    def synchronize(self) -> None:
        synchronize()


def get_cann_version(module: str = "CANN") -> str:
    return simulated.current().cann


def is_available() -> bool:
    """torch has no `npu` device here, so other libraries must keep their tensors on the CPU."""
    return False


def is_initialized() -> bool:
    return simulated.current().is_started


def device_count() -> int:
    count, listed = simulated.current().count, os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
    if listed is None:
        return count
    words = "".join(takewhile("0123456789,".__contains__, listed)).split(",")
    ids = list(takewhile(count.__gt__, map(int, takewhile(bool, words))))
    return len(ids) if all(a < b for a, b in pairwise(ids)) else 0


def get_device_name(device_name: Any = None) -> str:
    _check_index(device_name)
    return simulated.current().chip


def current_device() -> int:
    return _started().index


def set_device(device: int) -> None:
    _started(device).index = device


def can_device_access_peer(device_id: int, peer_device_id: int) -> bool:
    _started(device_id), _started(peer_device_id)
    return device_id != peer_device_id


def mem_get_info(device: Any = None) -> tuple[int, int]:
    _started(device)
    return MEMORY, MEMORY


def empty_cache() -> None:
    """torch keeps no freed memory on the CPU."""


def synchronize(device: Any = None) -> None:
    machine = _started(device)
    require(machine.capture is None, "a capture cannot wait for the device")
    machine.replaying = machine.racing = None


def current_stream(device: Any = None) -> Stream:
    streams = _started(device).streams
    if not streams:
        streams.append(Stream.__new__(Stream))
    return streams[-1]


@contextmanager
def stream(stream: Stream) -> Iterator[None]:
    current_stream()
    streams = simulated.current().streams
    streams.append(stream)
    try:
        yield
    finally:
        streams.pop()


CLASSES = Stream, Event
FUNCTIONS = (
    is_available,
    is_initialized,
    device_count,
    get_device_name,
    current_device,
    set_device,
    can_device_access_peer,
    mem_get_info,
    empty_cache,
    synchronize,
    current_stream,
    stream,
)


def _check_index(index: Any) -> None:
    if isinstance(index, int) and not 0 <= index < device_count():
        raise AssertionError("Invalid device id")


def _started(index: Any = None) -> simulated.Device:
    _check_index(index)
    machine = simulated.current()
    machine.is_started = True
    return machine

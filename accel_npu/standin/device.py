"""The state of the simulated machine."""

import re
from dataclasses import dataclass, field
from typing import Any

DEFAULT_CANN = "9.2.0"


@dataclass
class Device:
    cann: str
    chip: str
    count: int
    has_nnal: bool
    index: int = 0
    is_started: bool = False  # after which a real process cannot fork
    replaying: Any = None  # the stream of the last replay, until the host waits for it
    after_replay: list[Any] = field(default_factory=list)  # the streams that wait for that replay
    racing: Any = None  # the stream of an update that a replay would not wait for
    capture: Any = None
    updated_task: Any = None
    streams: list[Any] = field(default_factory=list)

    def has_cann(self, major: int, minor: int) -> bool:
        """An unknown version behaves as the oldest that the vendor pairs with torch 2.11."""
        return ([int(n) for n in re.findall("[0-9]+", self.cann)[:2]] or [9, 1]) >= [major, minor]


_installed: list[Device] = []


def current() -> Device:
    if not _installed:
        raise RuntimeError("the Ascend stand-in has been removed")
    return _installed[0]


def replace(device: Device | None) -> None:
    _installed[:] = [] if device is None else [device]

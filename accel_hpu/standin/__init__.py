"""A stand-in for Intel's software on CPU tensors: `ACCEL_SIMULATE=hpu`."""

import importlib.metadata
import re
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from accel import PlatformError
from accel.plugin import settings
from accel_hpu.device import bridge, cards
from accel_hpu.platform import HpuPlatform
from accel_hpu.standin import operator
from accel_hpu.standin.runtime import Runtime

DEFAULT_RELEASE = bridge.OLDEST_RELEASE


class StandInPlatform(HpuPlatform):
    """The real platform, given the stand-in's cards: one, or those in `HABANA_VISIBLE_MODULES`."""

    def __init__(self) -> None:
        release = settings.simulated()[1]
        modules = cards.listed_modules() or [0]
        install(release or DEFAULT_RELEASE, len(modules))
        found = [cards.Card("GAUDI2", f"0000:{m:02x}:00.0", m) for m in modules]
        super().__init__(found, tensor_device="cpu")


def install(release: str = DEFAULT_RELEASE, count: int = 1) -> Runtime:
    """Puts the stand-in where the vendor's modules would be.

    `torch.hpu` stays absent, or other libraries would try to move tensors to the card.
    """
    if not re.fullmatch(r"[0-9]{1,4}(\.[0-9]{1,4}){1,3}", release):
        raise PlatformError(f"ACCEL_SIMULATE takes hpu or hpu:{DEFAULT_RELEASE}, got {release!r}")
    uninstall()
    runtime = Runtime(release, count)
    for name, contents in runtime.modules().items():
        module = sys.modules[name] = _Module(name)
        vars(module).update(contents, __spec__=ModuleSpec(name, None, is_package=True), __path__=[])
        parent, _, child = name.rpartition(".")
        if parent:
            setattr(sys.modules[parent], child, module)
    sys.meta_path.insert(0, _Record(release))
    return runtime


def uninstall() -> None:
    operator.listeners.clear()
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _Record)]
    for name, module in list(sys.modules.items()):
        if type(module) is _Module:
            del sys.modules[name]


class _Module(ModuleType):
    """Marks what `uninstall` removes."""


class _Record(importlib.metadata.Distribution):
    """The bridge's package record, which finds itself."""

    def __init__(self, release: str) -> None:
        self._text = f"Name: {bridge.DISTRIBUTION}\nVersion: {release}\n"

    def read_text(self, filename: str) -> str | None:
        return self._text if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Path:
        return Path(path)

    def find_spec(self, *_: Any) -> None:
        return None

    def find_distributions(self, context: Any) -> Iterator["_Record"]:
        if context.name == bridge.DISTRIBUTION:
            yield self

"""The frozen description of a device and its software, which is all that choice looks at."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

from accel.errors import one_line


class DeviceCapability(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


@dataclass(frozen=True)
class Package:
    """An installed library. `fault` says why it does not work, if it does not."""

    name: str
    version: str = "unknown"
    fault: str | None = None


@dataclass(frozen=True, kw_only=True)
class Machine:
    platform: str
    device_name: str
    capability: DeviceCapability | None = None
    packages: tuple[Package, ...] = ()

    def package(self, name: str) -> Package | None:
        return next((package for package in self.packages if package.name == name), None)


def probe_package(name: str, module: str, check: Callable[[ModuleType], str]) -> Package | None:
    """Import a library and let `check` try it and give its version. `None` means absent."""
    try:
        if sys.modules.get(module) is None and importlib.util.find_spec(module) is None:
            return None
    except ModuleNotFoundError:  # its parent package is absent
        return None
    try:
        return Package(name, str(check(importlib.import_module(module))))
    except Exception as error:  # native libraries fail to load in many ways
        return Package(name, fault=one_line(error))

"""The frozen description of a device and its software, which is all that choice looks at."""

import importlib
import warnings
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
    """An installed library or tool.

    Attributes:
        fault: why it does not work, if it does not.
        may_be_unrecorded: an earlier accel did not look for it, so tuning results without it hold.
        is_library: tuning results hold for the libraries' versions, whatever tools come and go.
    """

    name: str
    version: str = "unknown"
    fault: str | None = None
    may_be_unrecorded: bool = False
    is_library: bool = True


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
        # The user did not import it. Its warnings are recorded, as it may undo a filter.
        with warnings.catch_warnings(record=True):
            return Package(name, str(check(importlib.import_module(module))))
    except Exception as error:  # native libraries fail to load in many ways
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            return None  # it or its parent package, and not something that they import
        return Package(name, fault=one_line(error))

"""Finding the platform. Only the winner's code is imported.

An entry point in the group `accel.platforms` names a light function that returns the dotted
path of a platform class, or `None` if its device is not here. Its module may also define
`why_absent() -> str`, for messages, and `PLATFORM_CLASS`, for described machines. If a variable
can hide its devices, `VISIBLE_DEVICES` names it, and `why_hidden() -> str` says when it hides all.
"""

import logging
import os
import pkgutil
import sys
from dataclasses import dataclass
from functools import cache, partial
from importlib.metadata import EntryPoint, entry_points

import torch

from accel import settings
from accel.errors import InvalidInputError, PlatformError, did_you_mean, one_line
from accel.platform.base import OmniPlatform

GROUP = "accel.platforms"
CPU_CLASS = "accel.cpu.platform.CpuPlatform"
# As in pyproject.toml, for a source tree that was never installed.
BUILT_IN = {"cuda": "accel_cuda:detect", "npu": "accel_npu:detect", "hpu": "accel_hpu:detect"}
STAND_INS = ("npu", "hpu")
logger = logging.getLogger("accel")


@dataclass(frozen=True)
class Finding:
    """A platform's class, or why it has none here."""

    class_path: str | None
    reason: str = ""
    is_broken: bool = False


def get_platform(name: str | None = None) -> OmniPlatform:
    """The named platform, else the one in `ACCEL_PLATFORM`, else the one that is detected."""
    if name is not None and not isinstance(name, str):
        raise InvalidInputError(f"a platform's name must be a string, got {name!r}")
    if name and name.strip():
        return _load(_known_name(name, "platform"))
    if forced := settings.read(settings.PLATFORM):
        stand_in()  # a misspelt one is reported even where it does not apply
        return _load(_known_name(forced, settings.PLATFORM))
    return _load(_detect())


def platform_of(device: torch.device) -> OmniPlatform:
    """The platform whose tensors live on this device."""
    # A stand-in keeps its tensors on the CPU, and a plugin need not be named after its devices.
    is_chosen = settings.read(settings.PLATFORM) or settings.read(settings.SIMULATE)
    if is_chosen or device.type not in platform_names():
        current = get_platform()
        if current.get_torch_device().type == device.type:
            return current
    if device.type not in platform_names():
        raise InvalidInputError(
            f"no platform serves tensors on '{device}'; there are {', '.join(platform_names())}"
        )
    return _load(device.type)


def platform_names() -> list[str]:
    return ["cpu", *_entry_points()]


def described_platforms() -> list[type[OmniPlatform]]:
    """The platform classes that can be imported without their device."""
    paths = (_hook(name, "PLATFORM_CLASS") for name in _entry_points() if not find(name).is_broken)
    return [pkgutil.resolve_name(path) for path in paths if isinstance(path, str)]


@cache
def find(name: str) -> Finding:
    if name == "cpu":
        return Finding(CPU_CLASS)
    try:
        if class_path := _entry_points()[name].load()():
            return Finding(class_path)
        why_absent = _hook(name, "why_absent")
        return Finding(None, why_absent() if callable(why_absent) else "no device was found")
    except Exception as error:  # one broken plugin must not stop the others
        return Finding(None, f"installed but broken: {one_line(error)}", is_broken=True)


def _hook(name: str, attribute: str) -> object:
    detect = _entry_points()[name].load()
    return getattr(sys.modules.get(detect.__module__), attribute, None)


@cache
def _entry_points() -> dict[str, EntryPoint]:
    built_in = [EntryPoint(name, value, GROUP) for name, value in BUILT_IN.items()]
    return {point.name.lower(): point for point in (*built_in, *entry_points(group=GROUP))}


def _known_name(text: str, source: str) -> str:
    name, names = text.strip().lower(), platform_names()
    if name not in names:
        hint = did_you_mean(name, names)
        raise InvalidInputError(f"unknown {source} {text!r}{hint}; use one of {', '.join(names)}")
    return name


def stand_in() -> str | None:
    """The platform that `ACCEL_SIMULATE` names."""
    if (simulated := settings.read(settings.SIMULATE)) is None:
        return None
    name = settings.simulated()[0]
    if name not in STAND_INS:
        raise InvalidInputError(
            f"{settings.SIMULATE}={simulated!r} names no stand-in{did_you_mean(name, STAND_INS)}; "
            f"use {' or '.join(STAND_INS)}"
        )
    return name


@cache
def _detect() -> str:
    # A stand-in that was asked for does not compete with real devices.
    names = [simulated] if (simulated := stand_in()) else list(_entry_points())
    findings = {name: find(name) for name in names}
    for name, finding in findings.items():
        if finding.is_broken:
            logger.warning("accel skips the %s platform: %s", name, finding.reason)
    present = [name for name, finding in findings.items() if finding.class_path]
    if len(present) > 1:
        raise PlatformError(
            f"several platforms report a device: {', '.join(present)}; "
            f"set {settings.PLATFORM} to one of them"
        )
    if not present and (reason := _why_hidden("cpu")):
        logger.warning(
            "accel runs on the CPU: %s. %s=cpu silences this.", reason, settings.PLATFORM
        )
    return present[0] if present else "cpu"


def _why_hidden(name: str) -> str:
    """The visibility variables that keep devices from a program on this platform, if any."""
    if name == "cpu":
        others = (other for other in _entry_points() if not find(other).is_broken)
        hooks = (_hook(other, "why_hidden") for other in others)
        return "; ".join(filter(None, (hook() for hook in hooks if callable(hook))))
    variable = _hook(name, "VISIBLE_DEVICES")
    if isinstance(variable, str) and variable in os.environ:
        return f"{variable}={os.environ[variable]!r} selects the visible devices"
    return ""


@cache
def _load(name: str) -> OmniPlatform:
    settings.warn_of_misspellings()
    finding = find(name)
    if finding.class_path is None:
        raise PlatformError(f"the {name} platform is not available: {finding.reason}")
    try:
        platform = pkgutil.resolve_name(finding.class_path)()
    except Exception as error:
        is_own = isinstance(error, PlatformError)
        state = f"not available: {error}" if is_own else f"installed but broken: {one_line(error)}"
        raise PlatformError(
            f"the {name} platform is {state}; {settings.PLATFORM}=cpu runs without it"
        ) from error
    if not isinstance(platform, OmniPlatform):
        raise PlatformError(f"{finding.class_path} of the {name} platform is not an OmniPlatform")
    platform._why_hidden = partial(_why_hidden, name)
    return platform

"""Finding the platform. Only the winner's code is imported."""

import logging
import os
import pkgutil
from dataclasses import dataclass
from functools import cache, partial

import torch

from accel import settings
from accel.errors import InvalidInputError, PlatformError, did_you_mean, one_line
from accel.platform import plugins
from accel.platform.base import OmniPlatform

CPU_CLASS = "accel.cpu.platform.CpuPlatform"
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
    return _load(_owner(device.type))


def _owner(device_type: str) -> str:
    """Two vendors' builds of torch may share a device type. The one that is here has it."""
    if find(device_type).class_path:
        return device_type
    declared = plugins.declared_by_all("DEVICE_TYPE")
    others = (name for name in declared if declared[name] == device_type and find(name).class_path)
    return next(others, device_type)


def platform_names() -> list[str]:
    return ["cpu", *plugins.installed()]


def described_platforms() -> list[type[OmniPlatform]]:
    """The platform classes that can be imported without their device."""
    paths = (
        plugins.declared(name, "PLATFORM_CLASS")
        for name in plugins.installed()
        if not find(name).is_broken
    )
    return [pkgutil.resolve_name(path) for path in paths if isinstance(path, str)]


@cache
def find(name: str) -> Finding:
    if name == "cpu":
        return Finding(CPU_CLASS)
    try:
        if class_path := plugins.installed()[name].load()():
            return Finding(class_path)
        why_absent = plugins.declared(name, "why_absent")
        return Finding(None, why_absent() if callable(why_absent) else "no device was found")
    except Exception as error:  # one broken plugin must not stop the others
        return Finding(None, f"installed but broken: {one_line(error)}", is_broken=True)


def _vendor_variables() -> list[str]:
    return [name for names in plugins.declared_by_all("VARIABLES").values() for name in names]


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
    if name not in (stand_ins := list(plugins.declared_by_all("HAS_STAND_IN"))):
        raise InvalidInputError(
            f"{settings.SIMULATE}={simulated!r} names no stand-in{did_you_mean(name, stand_ins)}; "
            f"use {' or '.join(stand_ins)}"
        )
    return name


@cache
def _detect() -> str:
    # A stand-in that was asked for does not compete with real devices.
    names = [simulated] if (simulated := stand_in()) else list(plugins.installed())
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
        others = (other for other in plugins.installed() if not find(other).is_broken)
        hooks = (plugins.declared(other, "why_hidden") for other in others)
        return "; ".join(filter(None, (hook() for hook in hooks if callable(hook))))
    variable = plugins.declared(name, "VISIBLE_DEVICES")
    if isinstance(variable, str) and variable in os.environ:
        return f"{variable}={os.environ[variable]!r} selects the visible devices"
    return ""


@cache
def _load(name: str) -> OmniPlatform:
    settings.warn_of_misspellings(_vendor_variables)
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

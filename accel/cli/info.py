"""Show the platform, its devices, library versions and the state of each backend."""

import argparse
import platform as python
from typing import Any

from accel.attn.capabilities import machine_reasons
from accel.attn.dispatch.select import BackendClass
from accel.machine import Machine
from accel.platform import detection
from accel.platform.base import OmniPlatform
from accel.utils.report import Report, printable, table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none of its own."""


def run(args: argparse.Namespace) -> Report:
    platform = detection.get_platform()
    machine = platform.get_machine()
    versions = {"python": python.python_version()}
    versions |= {package.name: package.version for package in machine.packages if not package.fault}
    if runtime := platform.get_device_version():
        versions[platform.name] = runtime
    devices = [_device(platform, index) for index in range(platform.get_device_count())]
    backends = [_backend(backend, machine) for backend in platform.attention_order(machine)]
    others = {
        name: detection.find(name).reason or "available"
        for name in detection.platform_names()
        if name != platform.name
    }
    device_rows = (
        [d["index"], d["name"], d["capability"] or "-", f"{d['total_memory'] / 2**30:.1f} GiB"]
        for d in devices
    )
    parts = [
        f"Platform: {platform.name}",
        table(["Device", "Name", "Capability", "Memory"], device_rows),
        "Versions: " + printable(", ".join(map(" ".join, versions.items()))),
        table(
            ["Backend", "State", "Why"],
            ([b["name"], b["state"], "; ".join(b["reasons"])] for b in backends),
        ),
        table(["Other platform", "State"], others.items()),
    ]
    data = {"platform": platform.name, "devices": devices, "versions": versions}
    return Report({**data, "backends": backends, "other_platforms": others}, "\n\n".join(parts))


def _device(platform: OmniPlatform, index: int) -> dict[str, Any]:
    capability = platform.get_device_capability(index)
    return {
        "index": index,
        "name": platform.get_device_name(index),
        "capability": capability and str(capability),
        "total_memory": platform.get_device_total_memory(index),
    }


def _backend(backend: BackendClass, machine: Machine) -> dict[str, Any]:
    capabilities = backend.capabilities_on(machine)
    reasons = list(machine_reasons(capabilities, machine))
    needed = [machine.package(name) for name in capabilities.packages]
    if any(package and package.fault for package in needed):
        state = "installed but broken"
    elif reasons:
        fits = capabilities.takes_capability(machine.capability)
        state = "absent" if fits and not all(needed) else "not for this machine"
    else:
        state, reasons = "usable", ["runs only by name"] * capabilities.by_name_only
    return {"name": backend.name, "state": state, "reasons": reasons}

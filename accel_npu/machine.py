"""An Ascend machine as choice sees it: the chip's family and the CANN release."""

import re

from accel.machine import Machine, Package

UNKNOWN_CANN = "not known"  # the vendor's words; treated as older than every release
FAMILIES = {"A2": "910B[0-9]", "A3": "910_93", "A5": "950", "310P": "310P"}

# What backends require. A machine lists each one that it meets among its packages.
CANN = "CANN"
ATB = "ATB"
FIA_CANN = "CANN 8.3 or later"
FUSED_CHIP = "an A2, A3 or A5 chip"
ATB_CHIP = "an A2 or A3 chip"


def cann_release(version: str) -> tuple[int, int] | None:
    """The two leading numbers. `8.3.RC1` is an ordinary 8.3, which PEP 440 would sort below it."""
    found = re.match(r"\s*([0-9]{1,9})\.([0-9]{1,9})", version)
    return (int(found[1]), int(found[2])) if found else None


def has_cann(machine: Machine, release: tuple[int, int]) -> bool:
    cann = machine.package(CANN)
    return cann is not None and (cann_release(cann.version) or (0, 0)) >= release


def chip_family(device_name: str) -> str | None:
    """From the name, since the vendor's number for the chip would start its runtime."""
    matches = (name for name, model in FAMILIES.items() if re.match(f"Ascend{model}", device_name))
    return next(matches, None)


def packages(device_name: str, cann: str, atb_fault: str | None = None) -> tuple[Package, ...]:
    family = chip_family(device_name)
    requirements = {
        Package(FIA_CANN, cann): (cann_release(cann) or (0, 0)) >= (8, 3),
        Package(FUSED_CHIP, device_name): family in ("A2", "A3", "A5"),
        Package(ATB_CHIP, device_name): family in ("A2", "A3"),
    }
    met = (package for package, is_met in requirements.items() if is_met)
    return Package(CANN, cann), Package(ATB, fault=atb_fault), *met


def described(device_name: str, cann: str = "9.0.0") -> Machine:
    return Machine(platform="npu", device_name=device_name, packages=packages(device_name, cann))

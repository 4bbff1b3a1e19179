"""An Ascend machine as backend selection sees it: the chip's family and the CANN release."""

from accel.plugin import ChipFamily, Machine, Package, release

UNKNOWN_CANN = "not known"  # the vendor's words; treated as older than every release
CANN = "CANN"
ATB = "ATB"

A2 = ChipFamily("A2", "Ascend910B[0-9]")
A3 = ChipFamily("A3", "Ascend910_93")
A5 = ChipFamily("A5", "Ascend950")
FAMILIES = A2, A3, A5, ChipFamily("310P", "Ascend310P")
FUSED_CHIPS = A2, A3, A5
ATB_CHIPS = A2, A3


def cann_release(version: str) -> tuple[int, ...] | None:
    """The two leading numbers. `8.3.RC1` is an ordinary 8.3, which PEP 440 would sort below it."""
    return release(version) or None


def has_cann(machine: Machine, least: tuple[int, int]) -> bool:
    cann = machine.package(CANN)
    return cann is not None and release(cann.version) >= least


def has_atb(machine: Machine) -> bool:
    atb = machine.package(ATB)
    is_usable = atb is not None and not atb.fault
    return is_usable and any(chip.includes(machine.device_name) for chip in ATB_CHIPS)


def chip_family(device_name: str) -> str | None:
    """From the name, since the vendor's number for the chip would start its runtime."""
    return next((family.name for family in FAMILIES if family.includes(device_name)), None)


def packages(cann: str, atb_fault: str | None = None) -> tuple[Package, ...]:
    return Package(CANN, cann), Package(ATB, fault=atb_fault)


def described(device_name: str, cann: str = "9.0.0") -> Machine:
    return Machine(platform="npu", device_name=device_name, packages=packages(cann))

"""Capabilities that differ from card to card, and from one version of a package to the next."""

import dataclasses
from functools import cache
from typing import ClassVar

from accel import AttentionBackend, AttentionSpec
from accel.plugin import Capabilities, Machine, machine_reasons, release, unsupported_reasons

BLACKWELL_MAJORS = (10, 11, 12)


def on_cards(row: Capabilities, *cards: str, since: str | None = None) -> Capabilities:
    """A row of `support`: what a package can do on these cards, from a version on."""
    return dataclasses.replace(row, capabilities=cards, min_version=since)


class MultiArchBackend(AttentionBackend):
    """Its capabilities are the first row of `support` that the machine and the spec meet.

    Attributes:
        part: a piece of the package that is probed apart, and listed only if it is broken.
    """

    support: ClassVar[tuple[Capabilities, ...]]
    part: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        if "support" in vars(cls):
            cls.capabilities = cls.support[0]
        super().__init_subclass__()

    @classmethod
    def capabilities_on(cls, machine: Machine, spec: AttentionSpec | None = None) -> Capabilities:
        rows = tuple(row for row in cls.support if spec and spec.layout in row.layouts)
        able = (row for row in rows if spec and not unsupported_reasons(row, machine, spec))
        best = next(able, None) or _best_row(rows or cls.support, machine)
        if spec and not any(machine.package(row.packages[0]) for row in cls.support):
            best = _best_row(
                _rows_if_installed(rows, machine, spec) or rows or cls.support, machine
            )
        if machine.package(cls.part):
            return dataclasses.replace(best, packages=(*best.packages, cls.part))
        return best


def _rows_if_installed(
    rows: tuple[Capabilities, ...], machine: Machine, spec: AttentionSpec
) -> tuple[Capabilities, ...]:
    """Those that lack only their package."""
    return tuple(
        row
        for row in rows
        if not unsupported_reasons(dataclasses.replace(row, packages=()), machine, spec)
    )


@cache
def _best_row(rows: tuple[Capabilities, ...], machine: Machine) -> Capabilities:
    """The first row that the machine meets, or else one that best says why none is."""
    own = [row for row in rows if row.takes_capability(machine.capability)]
    if not own:  # no package would help
        cards = tuple(card for row in rows for card in row.capabilities)
        return dataclasses.replace(rows[0], packages=(), capabilities=cards)
    for row in own:
        if not any(machine_reasons(row, machine)):
            return row
    installed = [row for row in rows if machine.package(row.packages[0])]
    if faulty := [row for row in own if row in installed]:
        names = tuple(dict.fromkeys(row.packages[0] for row in faulty))
        since = min(filter(None, (row.min_version for row in faulty)), key=release, default=None)
        return dataclasses.replace(faulty[-1], packages=names, min_version=since)
    others = dict.fromkeys(row.packages[0] for row in own if row.packages != own[0].packages)
    remarks = [f"{' or '.join(others)} would also do"] if others else []
    card = f"compute capability {machine.capability}"
    if machine.capability and machine.capability.major in BLACKWELL_MAJORS:
        card = f"Blackwell, {card}"
    if unfit := dict.fromkeys(row.packages[0] for row in installed):
        verb = "has" if len(unfit) == 1 else "have"
        remarks.append(f"{' and '.join(unfit)} {verb} no kernels for {card}")
    return dataclasses.replace(own[0], if_absent="; ".join(remarks))

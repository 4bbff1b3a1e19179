"""Limits that differ from card to card, and from one version of a package to the next."""

import dataclasses
from functools import cache
from typing import Any, ClassVar, Self, cast

import torch
from accel.attn.limits import Limits, machine_objections, objections, release

from accel.attn.backend import AttentionBackend
from accel.attn.spec import AttentionSpec
from accel.machine import Machine

BLACKWELL_MAJORS = (10, 11, 12)


def on_cards(limits: Limits, *capabilities: str, since: str | None = None) -> Limits:
    """A row of `CardBackend.support`: what a package can do on these cards, from a version on."""
    return dataclasses.replace(limits, capabilities=capabilities, min_version=since)


class CardBackend(AttentionBackend):
    """A backend whose `limits` are the first row of `support` that the machine and spec meet.

    Attributes:
        part: a piece of the package that is probed apart, and listed only if it is broken.
    """

    support: ClassVar[tuple[Limits, ...]]
    part: ClassVar[str] = ""

    def __init_subclass__(cls) -> None:
        if "support" in vars(cls):
            cls.limits = cls.support[0]

    def __init__(self, spec: AttentionSpec, device: torch.device, machine: Machine) -> None:
        vars(self)["limits"] = self.on(machine, spec).limits
        super().__init__(spec, device, machine)

    @classmethod
    def on(cls, machine: Machine, spec: AttentionSpec | None = None) -> type[Self]:
        """The class as choice should see it on this machine."""
        rows = tuple(row for row in cls.support if spec and spec.layout in row.layouts)
        able = (row for row in rows if spec and not objections(row, machine, spec))
        limits = next(able, None) or _best_row(rows or cls.support, machine)
        if machine.package(cls.part):
            limits = dataclasses.replace(limits, packages=(*limits.packages, cls.part))
        return cls if limits == cls.limits else _with_limits(cast(type, cls), limits)


@cache
def _best_row(rows: tuple[Limits, ...], machine: Machine) -> Limits:
    """The first row that the machine meets, or else the limits that best say why none is."""
    own = [row for row in rows if row.takes_capability(machine.capability)]
    if not own:  # no package would help
        cards = tuple(card for row in rows for card in row.capabilities)
        return dataclasses.replace(rows[0], packages=(), capabilities=cards)
    for row in own:
        if not any(machine_objections(row, machine)):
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


@cache
def _with_limits(backend: type[CardBackend], limits: Limits) -> Any:
    names = {"__module__": backend.__module__, "__qualname__": backend.__qualname__}
    return type(backend.__name__, (backend,), {"limits": limits, **names})

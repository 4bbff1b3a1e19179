"""Limits that differ from card to card, and from one version of a package to the next."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar, Self, cast

import torch

from accel.attn.backend import AttentionBackend
from accel.attn.limits import Limits, machine_objections
from accel.attn.spec import AttentionSpec
from accel.machine import DeviceCapability, Machine

BLACKWELL_MAJORS = (10, 11, 12)


@dataclass(frozen=True)
class Support:
    """What one package can do on some cards.

    Attributes:
        cards: compute capabilities, each written as `8.6`, `8.x` or `8.0+`.
        since: the least version of the package.
        part: a piece of the package that is probed apart, and listed only if it is broken.
    """

    cards: tuple[str, ...]
    limits: Limits
    since: str | None = None
    part: str | None = None

    @property
    def package(self) -> str:
        return self.limits.packages[0]

    def covers(self, capability: DeviceCapability | None) -> bool:
        return capability is not None and any(
            capability >= release(card)
            if card.endswith("+")
            else card in (str(capability), f"{capability.major}.x")
            for card in self.cards
        )

    def limits_on(self, machine: Machine) -> Limits:
        package, needed = machine.package(self.package), self.package
        if package and self.since and () < release(package.version) < release(self.since):
            needed = f"{self.package} {self.since} or later"
        elif package and not package.fault and self.part and machine.package(self.part):
            needed = self.part
        return dataclasses.replace(self.limits, packages=(needed,))


class CardBackend(AttentionBackend):
    """A backend whose `limits` are those of the first row of `support` that the machine meets."""

    support: ClassVar[tuple[Support, ...]]

    def __init_subclass__(cls) -> None:
        if "support" in vars(cls):
            cls.limits = cls.support[0].limits

    def __init__(self, spec: AttentionSpec, device: torch.device, machine: Machine) -> None:
        vars(self)["limits"] = fitted_limits(self.support, machine)
        super().__init__(spec, device, machine)

    @classmethod
    def on(cls, machine: Machine) -> type[Self]:
        """The class as choice should see it on this machine."""
        limits = fitted_limits(cls.support, machine)
        return cls if limits == cls.limits else _with_limits(cast(type, cls), limits)


def release(version: str) -> tuple[int, ...]:
    """The major and minor number, or nothing if the text has none."""
    numbers = re.match(r"(\d+)\.(\d+)", version)
    return tuple(map(int, numbers.groups())) if numbers else ()


@cache
def fitted_limits(rows: tuple[Support, ...], machine: Machine) -> Limits:
    """Those of the first row that the machine meets, or else those that best say why none is."""
    own = [row for row in rows if row.covers(machine.capability)]
    for limits in (row.limits_on(machine) for row in own):
        if not any(machine_objections(limits, machine)):
            return limits
    if installed := [row for row in own if machine.package(row.package)]:
        return installed[-1].limits_on(machine)
    if not own:
        return _for_other_cards(dataclasses.replace(rows[0].limits, packages=()), rows)
    if stranded := [row for row in rows if machine.package(row.package)]:
        is_blackwell = machine.capability and machine.capability.major in BLACKWELL_MAJORS
        lack = f" has no kernels for {'Blackwell' if is_blackwell else 'this card'}"
        return _for_other_cards(own[0].limits, stranded[:1], f" ({stranded[0].package}{lack})")
    return own[0].limits


def either(cards: Sequence[str]) -> str:
    """Without the cards that an open range among them includes."""
    least = min((release(card) for card in cards if card.endswith("+")), default=None)
    firsts = {card: release(card.replace("x", "0")) for card in cards if not card.endswith("+")}
    words = sorted((c for c in firsts if not least or firsts[c] < least), key=firsts.__getitem__)
    if least:
        words.append(f"{least[0]}.{least[1]} or later")
    return " or ".join(words)


def _for_other_cards(limits: Limits, rows: Sequence[Support], remark: str = "") -> Limits:
    # `Limits` names one capability and prints its two halves. Words never equal a real one.
    words: Any = (either([card for row in rows for card in row.cards]) + remark).split(".", 1)
    return dataclasses.replace(limits, only_capability=tuple(words))


@cache
def _with_limits(backend: type[CardBackend], limits: Limits) -> Any:
    names = {"__module__": backend.__module__, "__qualname__": backend.__qualname__}
    return type(backend.__name__, (backend,), {"limits": limits, **names})

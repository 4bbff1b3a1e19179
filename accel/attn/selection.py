"""Choice as a pure function of the spec, the machine and any measurements."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from accel.attn.backend import AttentionBackend
from accel.attn.limits import objections
from accel.attn.shape import Shape
from accel.attn.spec import AttentionSpec
from accel.machine import Machine

BackendClass = type[AttentionBackend]


@dataclass(frozen=True)
class Candidate:
    """A backend, and why it cannot serve. No reasons means that it can."""

    name: str
    reasons: tuple[str, ...]


@dataclass(frozen=True)
class Explanation:
    """The candidates, best first. `basis` says what settled the choice."""

    spec: AttentionSpec
    chosen: str | None
    candidates: tuple[Candidate, ...]
    basis: str

    def __str__(self) -> str:
        losers = [f"{c.name}: {'; '.join(c.reasons)}" for c in self.candidates if c.reasons]
        return "\n  ".join([f"{self.chosen} for {self.spec}, by {self.basis}", *losers])


def choose(
    spec: AttentionSpec,
    machine: Machine,
    order: Sequence[BackendClass],
    shape: Shape | None = None,
    times: Mapping[str, float] | None = None,
) -> Explanation:
    """The first backend with no objection: by measured `times` if any, else in the `order`."""
    ranked = list(order)
    if times:
        ranked.sort(key=lambda backend: times.get(backend.name, math.inf))
    if shape is not None and shape.has_capacity:
        ranked.sort(key=lambda backend: not backend.supports_capture)
    candidates = []
    for backend in ranked:
        reasons = objections(backend.limits, machine, spec, shape)
        if backend.limits.by_name_only:
            reasons.append("runs only by name")
        candidates.append(Candidate(backend.name, tuple(reasons)))
    chosen = next((c.name for c in candidates if not c.reasons), None)
    basis = "measured speed" if times and chosen in times else "the platform's order"
    return Explanation(spec, chosen, tuple(candidates), basis)

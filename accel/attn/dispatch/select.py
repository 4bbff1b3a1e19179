"""Choice as a pure function of the spec, the machine and any measurements."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from accel.attn.backend import AttentionBackend
from accel.attn.capabilities import unsupported_reasons
from accel.attn.descriptor import BatchDescriptor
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


def why_not(
    backend: BackendClass,
    machine: Machine,
    spec: AttentionSpec,
    descriptor: BatchDescriptor | None = None,
) -> list[str]:
    """Why the backend cannot serve. An empty list means that it can."""
    return unsupported_reasons(backend.capabilities_on(machine, spec), machine, spec, descriptor)


def choose(
    spec: AttentionSpec,
    machine: Machine,
    order: Sequence[BackendClass],
    descriptor: BatchDescriptor | None = None,
    times: Mapping[str, float] | None = None,
) -> Explanation:
    """The first backend that can serve: by measured `times` if any, else in the `order`."""
    ranked = list(order)
    if times:
        ranked.sort(key=lambda backend: times.get(backend.name, math.inf))
    if descriptor is not None and descriptor.has_capacity:
        ranked.sort(key=lambda backend: not backend.supports_capture)
    if descriptor is not None and descriptor.is_on_device:
        ranked.sort(key=lambda backend: not backend.capabilities_on(machine, spec).plans_on_device)
    candidates = []
    for backend in ranked:
        capabilities = backend.capabilities_on(machine, spec)
        reasons = unsupported_reasons(capabilities, machine, spec, descriptor)
        if capabilities.by_name_only:
            reasons.append("runs only by name")
        most = capabilities.by_name_past_queries
        if most is not None and (descriptor.max_query_len if descriptor else 1) > most:
            reasons.append(f"runs only by name past {most} queries a sequence")
        candidates.append(Candidate(backend.name, tuple(reasons)))
    chosen = next((c.name for c in candidates if not c.reasons), None)
    basis = "measured speed" if times and chosen in times else "the platform's order"
    return Explanation(spec, chosen, tuple(candidates), basis)

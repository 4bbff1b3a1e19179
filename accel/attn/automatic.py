"""The backend that picks a kernel family for each plan or dense call."""

import logging
from collections.abc import Callable, Sequence

import torch

from accel.attn.backend import AttentionBackend, Built
from accel.attn.selection import BackendClass, choose
from accel.attn.shape import Shape
from accel.attn.spec import AttentionSpec
from accel.attn.tuning import Timings, shape_class
from accel.errors import BuildError
from accel.machine import Machine

logger = logging.getLogger("accel")


class AutomaticBackend(AttentionBackend):
    """Its `name` is that of its first choice; a plan's `backend_name` says what really runs."""

    def __init__(
        self,
        spec: AttentionSpec,
        device: torch.device,
        machine: Machine,
        order: Callable[[Shape | None], Sequence[BackendClass]],
        timings: Timings,
    ) -> None:
        super().__init__(spec, device, machine)
        self._order, self._timings = order, timings
        eligible = {c.name for c in choose(spec, machine, order(None)).candidates if not c.reasons}
        self._members = {
            member.name: member(spec, device, machine)
            for member in order(None)
            if member.name in eligible
        }
        self._rankings: dict[tuple[object, ...], list[str]] = {}
        self.name = next(iter(self._members))
        self.supports_capture = any(m.supports_capture for m in self._members.values())

    def warm_up(self) -> None:
        super().warm_up()
        for name in {min(times, key=times.__getitem__) for times in self._timings.values()}:
            if name in self._members:
                self._attempt(self._members[name], AttentionBackend.warm_up)

    def _route(
        self, shape: Shape, build: Callable[[AttentionBackend], Built]
    ) -> tuple[AttentionBackend, Built]:
        for name in self._ranking(shape):
            member = self._members.get(name)
            if member is not None and (served := self._attempt(member, build)):
                return served
        raise BuildError(f"no backend could be built for {self.spec}")

    def _attempt(
        self, member: AttentionBackend, build: Callable[[AttentionBackend], Built]
    ) -> tuple[AttentionBackend, Built] | None:
        try:
            return member, build(member)
        except BuildError as error:
            logger.warning("accel skips %s from now on: %s", member.name, error)
            self._members.pop(member.name, None)
            return None

    def _ranking(self, shape: Shape) -> list[str]:
        size = shape_class(shape)
        key = (size, shape.traits)
        if key not in self._rankings:
            times = self._timings.get(size)
            verdict = choose(self.spec, self._machine, self._order(shape), shape, times)
            self._rankings[key] = [c.name for c in verdict.candidates if not c.reasons]
        return self._rankings[key]

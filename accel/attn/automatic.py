"""The backend that picks a kernel family for each plan or dense call."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import product

import torch

from accel.attn.backend import AttentionBackend, Built
from accel.attn.batch import Batch, Capacity
from accel.attn.cache import KVCache
from accel.attn.limits import objections
from accel.attn.selection import BackendClass, choose
from accel.attn.shape import MaskKind, Shape
from accel.attn.spec import AttentionSpec, Layout
from accel.attn.step import Step
from accel.attn.tuning import Timings, shape_class
from accel.errors import BuildError, UnsupportedError
from accel.machine import Machine

logger = logging.getLogger("accel")


class AutomaticBackend(AttentionBackend):
    """Its `name` is that of its first choice; a plan's `backend_name` says what really runs.

    The first choice also sets what all must share: block size, cache, checks and any buckets.
    """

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
        first, *others = (
            member
            for member in order(None)
            if not (member.limits.by_name_only or objections(member.limits, machine, spec))
        )
        self._first = first(spec, device, machine)
        self.block_size, self.buckets = self._first.block_size, self._first.buckets
        self._plan_class = self._first._plan_class
        if spec.layout is Layout.PAGED:
            spec = dataclasses.replace(spec, block_size=self.block_size)
        self._members = {first.name: self._first} | {
            member.name: member(spec, device, machine)
            for member in others
            if not objections(member.limits, machine, spec)
        }
        self._rankings: dict[Shape, list[str]] = {}
        self._describe()

    def new_cache(self, num_blocks: int) -> KVCache:
        return self._first.new_cache(num_blocks)

    def split(self, batch: Batch) -> list[list[int]]:
        return self._first.split(batch)

    def warm_up(self) -> None:
        """Warms each member that some shape would be sent to."""
        warm: set[str] = set()
        while cold := [name for name in self._leaders() if name not in warm]:
            member = self._members[cold[0]]
            warm.add(member.name)
            try:
                member.warm_up()
            except BuildError as error:
                self._retire(member, error)
            except UnsupportedError as error:
                logger.debug("accel could not warm all of %s: %s", member.name, error)

    def _check(
        self, batch: Batch, capacity: Capacity | None = None, num_kv_tokens: int | None = None
    ) -> Step:
        return self._first._check(batch, capacity, num_kv_tokens)

    def _route(
        self, shape: Shape, build: Callable[[AttentionBackend], Built]
    ) -> tuple[AttentionBackend, Built]:
        for name in self._ranking(shape):
            if (member := self._members.get(name)) is None:
                continue
            try:
                return member, build(member)
            except BuildError as error:
                self._retire(member, error)
            except UnsupportedError as error:  # a limit that shows only in the sizes
                logger.debug("accel passes over %s for %s: %s", name, shape, error)
        raise UnsupportedError(f"no backend is left to serve {self.spec} with {shape}")

    def _retire(self, server: AttentionBackend, error: BuildError) -> None:
        if self._members.keys() <= {server.name}:
            raise error
        _warn_once(server.name, str(error))
        self._members.pop(server.name, None)
        self._dense_route.cache_clear()
        self._checked_calls.clear()
        self._describe()

    def _describe(self) -> None:
        self.name = next(iter(self._members))
        self.supports_capture = any(m.supports_capture for m in self._members.values())

    def _ranking(self, shape: Shape) -> list[str]:
        shape = shape.rounded()  # or a choice would depend on which shape of its class came first
        if (ranking := self._rankings.get(shape)) is None:
            times = self._timings.get(shape_class(shape))
            verdict = choose(self.spec, self._machine, self._order(shape), shape, times)
            ranking = self._rankings[shape] = [c.name for c in verdict.candidates if not c.reasons]
        return ranking

    def _leaders(self) -> list[str]:
        rankings = [self._ranking(shape) for shape in _sample_shapes(self.spec)]
        rankings += [sorted(times, key=times.__getitem__) for times in self._timings.values()]
        firsts = (next((name for name in each if name in self._members), "") for each in rankings)
        return [name for name in dict.fromkeys(firsts) if name]


def _sample_shapes(spec: AttentionSpec) -> Iterator[Shape]:
    masks = list(MaskKind) if spec.has_mask else [MaskKind.NONE]
    on_device = (False, True) if spec.layout is Layout.PAGED else (False,)
    capacities = (False,) if spec.layout is Layout.DENSE else (False, True)
    sizes = (1, 16, 256), (1, 8, 128, 2048, 32768), (128, 2048, 32768)
    return (Shape(*fields) for fields in product(*sizes, masks, on_device, capacities))


@cache
def _warn_once(name: str, cause: str) -> None:
    logger.warning("accel skips %s from now on: %s", name, cause)

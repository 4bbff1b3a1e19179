"""The backend that picks a kernel family for each plan or dense call."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

import torch

from accel.attn.backend import AttentionBackend
from accel.attn.batch import Batch, Capacity
from accel.attn.cache import KVCache
from accel.attn.descriptor import BatchDescriptor, MaskKind
from accel.attn.dispatch.select import BackendClass, choose, why_not
from accel.attn.dispatch.tuning import Timings, shape_class
from accel.attn.metadata import AttentionMetadata
from accel.attn.plan import Built
from accel.attn.spec import AttentionSpec, Layout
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
        order: Callable[[BatchDescriptor | None], Sequence[BackendClass]],
        timings: Timings,
    ) -> None:
        super().__init__(spec, device, machine)
        self._order, self._timings = order, timings
        able = {c.name for c in choose(spec, machine, order(None)).candidates if not c.reasons}
        first, *others = (candidate for candidate in order(None) if candidate.name in able)
        self._first = first(spec, device, machine)
        self.block_size, self.buckets = self._first.block_size, self._first.buckets
        self.plan_class = self._first.plan_class
        if spec.layout is Layout.PAGED:
            spec = dataclasses.replace(spec, block_size=self.block_size)
        self._candidates = {first.name: self._first} | {
            candidate.name: candidate(spec, device, machine)
            for candidate in others
            if not why_not(candidate, machine, spec)
        }
        self._rankings: dict[BatchDescriptor, list[str]] = {}
        self._describe()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.spec, self.device, self.machine, self._order, self._timings)

    def new_cache(
        self,
        num_blocks: int,
        key_scale: torch.Tensor | None = None,
        value_scale: torch.Tensor | None = None,
    ) -> KVCache:
        cache = self._first.new_cache(num_blocks)  # an override need not know of scales
        if key_scale is None and value_scale is None:
            return cache
        return KVCache(cache.key, cache.value, key_scale, value_scale)

    def split(self, batch: Batch) -> list[list[int]]:
        return self._first.split(batch)

    def warm_up(self) -> None:
        """Warms each candidate that some batch would be sent to."""
        warm: set[str] = set()
        while cold := [name for name in self._first_choices() if name not in warm]:
            candidate = self._candidates[cold[0]]
            warm.add(candidate.name)
            try:
                candidate.warm_up()
            except BuildError as error:
                self._disable(candidate, error)
            except UnsupportedError as error:
                logger.debug("accel could not warm all of %s: %s", candidate.name, error)

    def build_metadata(
        self, batch: Batch, capacity: Capacity | None = None, num_kv_tokens: int | None = None
    ) -> AttentionMetadata:
        return self._first.build_metadata(batch, capacity, num_kv_tokens)

    def _select(
        self,
        descriptor: BatchDescriptor,
        build: Callable[[AttentionBackend], Built],
        cache: KVCache | None = None,
    ) -> tuple[AttentionBackend, Built]:
        for name in self._ranking(descriptor):
            candidate = self._candidates.get(name)
            if candidate is None:
                continue
            if cache is not None and (reason := candidate.refuses_cache(cache)):
                _announce_fall(name, reason)
                continue
            try:
                return candidate, build(candidate)
            except BuildError as error:
                self._disable(candidate, error)
            except UnsupportedError as error:  # a limit that shows only in the sizes
                logger.debug("accel passes over %s for %s: %s", name, descriptor, error)
        raise UnsupportedError(f"no backend is left to serve {self.spec} with {descriptor}")

    def _disable(self, selected: AttentionBackend, error: BuildError) -> None:
        if self._candidates.keys() <= {selected.name}:
            raise error
        _warn_once(selected.name, str(error))
        self._candidates.pop(selected.name, None)
        self._dense_kernel_for.cache_clear()
        self._checked_calls.clear()
        self._describe()

    def _describe(self) -> None:
        self.name = next(iter(self._candidates))
        self.supports_capture = any(m.supports_capture for m in self._candidates.values())

    def _ranking(self, descriptor: BatchDescriptor) -> list[str]:
        # Rounded, or a choice would depend on which batch of its class came first.
        descriptor = descriptor.rounded()
        if (ranking := self._rankings.get(descriptor)) is None:
            times = self._timings.get(shape_class(descriptor))
            verdict = choose(self.spec, self.machine, self._order(descriptor), descriptor, times)
            ranking = self._rankings[descriptor] = [
                c.name for c in verdict.candidates if not c.reasons
            ]
        return ranking

    def _first_choices(self) -> list[str]:
        rankings = [self._ranking(descriptor) for descriptor in _sample_descriptors(self.spec)]
        rankings += [sorted(times, key=times.__getitem__) for times in self._timings.values()]
        firsts = (
            next((name for name in each if name in self._candidates), "") for each in rankings
        )
        return [name for name in dict.fromkeys(firsts) if name]


def _sample_descriptors(spec: AttentionSpec) -> Iterator[BatchDescriptor]:
    masks = list(MaskKind) if spec.has_mask and spec.layout is Layout.DENSE else [MaskKind.NONE]
    on_device = (False, True) if spec.layout is Layout.PAGED else (False,)
    capacities = (False,) if spec.layout is Layout.DENSE else (False, True)
    sizes = (1, 16, 256), (1, 8, 128, 2048, 32768), (128, 2048, 32768)
    return (BatchDescriptor(*fields) for fields in product(*sizes, masks, on_device, capacities))


@functools.cache
def _warn_once(name: str, cause: str) -> None:
    logger.warning("accel skips %s from now on: %s", name, cause)


@functools.cache
def _announce_fall(name: str, reason: str) -> None:
    logger.warning("accel uses a slower backend than %s for this cache, as it %s", name, reason)

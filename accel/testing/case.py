"""One call of a backend, compared with `REFERENCE` on the CPU."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any

import torch

import accel
from accel.attn.spec import with_dtypes
from accel.testing import samples
from accel.testing.tolerance import FP8_MATMUL_ERROR, SCORE_SPREAD, tolerance


class WrongResultError(accel.AccelError):
    """A backend gave a result that is not attention's."""


@dataclass(frozen=True, kw_only=True)
class Case:
    """Its `repr` is code that makes it again.

    Attributes:
        spec: an `AttentionSpec`'s arguments, with dtypes by name.
        mask: if dense, "keys" for padding, "bool" or "float" for a whole pattern.
        updated: whether the plan is first made for another batch, with a capacity.
    """

    spec: dict[str, Any] = field(hash=False)
    query_lens: Sequence[int]
    kv_lens: Sequence[int]
    mask: str | None = None
    updated: bool = False
    seed: int = 0

    def run(self, backend: str | None = None) -> None:
        """Raises `WrongResultError`, or `UnsupportedError` if the backend refuses."""
        spec = accel.AttentionSpec(**with_dtypes(self.spec))
        tried = _backend(accel.current_platform, spec, backend)
        if spec.layout == "paged":
            spec = dataclasses.replace(spec, block_size=tried.block_size)
        reference = _backend(accel.get_platform("cpu"), spec, "REFERENCE")
        compute = self._dense if spec.layout == "dense" else self._planned
        with torch.no_grad():
            results = [compute(_Inputs(each, self.seed)) for each in (tried, reference)]
        for name in results[1]:
            _compare(name, results[0].get(name), results[1][name], spec)

    def _dense(self, inputs: "_Inputs") -> dict[str, Any]:
        count, queries, keys = len(self.kv_lens), self.query_lens[0], self.kv_lens[0]
        q, k, v, sinks = inputs.tensors((count, queries), (count, keys))
        mask = None
        if self.mask == "keys":
            mask = inputs.normal(count, 1, 1, keys) > 0
        elif self.mask:
            bias = inputs.normal(1, q.shape[2], queries, keys)
            bias[:, :, queries // 2] = -math.inf
            mask = bias > -0.5 if self.mask == "bool" else bias
        return _named(inputs.backend.run(q, k, v, mask, sinks=sinks, **inputs.optional(self)))

    def _planned(self, inputs: "_Inputs") -> dict[str, Any]:
        backend, cache, new_lens = inputs.backend, None, list(self.kv_lens)
        given: dict[str, Any] = {"query_lens": self.query_lens, "kv_lens": self.kv_lens}
        if backend.spec.layout == "paged":
            new_lens = [min(pair) for pair in zip(self.query_lens, self.kv_lens, strict=True)]
            cache, tables, slots = inputs.cache(self.kv_lens)
            given |= {"block_tables": tables, "new_kv_lens": new_lens}
        q, k, v, sinks = inputs.tensors((sum(self.query_lens),), (sum(new_lens),))
        if spans := samples.random_spans(backend.spec, self.kv_lens, inputs.random):
            given["spans"] = spans
        batch = accel.Batch(**given)
        if self.updated:
            room = {"sequences": len(new_lens) + 1, "tokens": len(q) + 3}
            longest = {"max_query_len": max(self.query_lens), "max_kv_len": max(self.kv_lens)}
            nobody = accel.Batch(**{name: values[:0] for name, values in given.items()})
            plan = backend.plan(nobody, accel.Capacity(**room, **longest))
            plan.update(batch)
        else:
            plan = backend.plan(batch)
        results = _named(plan.run(q, k, v, cache, sinks=sinks, **inputs.optional(self)))
        if cache is not None:
            stores = (store.cpu() for store in (cache.key, cache.value) if store is not None)
            rows = (store.double().flatten(0, 1)[slots] for store in stores)
            results["the cache"] = torch.cat(list(rows), -1)
        return results


class _Inputs:
    """The same values for any backend, on its device."""

    def __init__(self, backend: accel.AttentionBackend, seed: int) -> None:
        self.backend, self.random = backend, torch.Generator().manual_seed(seed)

    def normal(self, *shape: int) -> torch.Tensor:
        values = torch.randn(shape, generator=self.random)
        return values.to(self.backend.spec.dtype).to(self.backend.device)

    def tensors(self, queries: tuple[int, ...], keys: tuple[int, ...]) -> tuple[Any, ...]:
        spec = self.backend.spec
        q = self.normal(*queries, spec.num_heads, spec.head_size) * SCORE_SPREAD
        # Slices of one projection, as models make them.
        both = self.normal(*keys, spec.num_kv_heads, spec.head_size + spec.value_head_size)
        k, v = both.split([spec.head_size, spec.value_head_size], -1)
        sinks = self.normal(spec.num_heads) * SCORE_SPREAD if spec.has_sinks else None
        return q, k, None if spec.latent else v, sinks

    def optional(self, case: Case) -> dict[str, Any]:
        spec, device = self.backend.spec, self.backend.device
        return samples.optional_inputs(spec, case.query_lens, case.kv_lens, device, self.random)

    def cache(self, kv_lens: Sequence[int]) -> tuple[accel.KVCache, list[list[int]], list[int]]:
        """Filled, in shuffled blocks; its tables; and the slots that hold a key."""
        size = self.backend.block_size
        counts = [math.ceil(keys / size) for keys in kv_lens]
        spec, scales = self.backend.spec, {}
        if spec.kv_dtype is torch.int8:  # fp8 keeps one scale, as most checkpoints do
            scales["key_scale"] = torch.ones(spec.num_kv_heads, device=self.backend.device)
        cache = samples.fill_cache(self.backend.new_cache(sum(counts) + 1, **scales), self.random)
        ids = torch.randperm(cache.num_blocks, generator=self.random).tolist()
        tables = [ids[a:b] for a, b in pairwise(accumulate(counts, initial=0))]
        places = (
            (table, j) for table, keys in zip(tables, kv_lens, strict=True) for j in range(keys)
        )
        return cache, tables, [table[j // size] * size + j % size for table, j in places]


@lru_cache(4)
def _backend(
    platform: accel.OmniPlatform, spec: accel.AttentionSpec, name: str | None
) -> accel.AttentionBackend:
    return platform.get_attn_backend(spec, name)


def _named(result: Any) -> dict[str, Any]:
    parts = result if isinstance(result, tuple) else (result,)
    return dict(zip(("the output", "the log-sum-exp"), parts, strict=False))


def _compare(name: str, actual: Any, expected: torch.Tensor, spec: accel.AttentionSpec) -> None:
    if actual is None or (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise WrongResultError(f"{name} is not {expected.dtype} shaped {list(expected.shape)}")
    limit = tolerance(spec.dtype) * (name != "the cache")  # which has only one right content
    actual, expected = actual.cpu().double(), expected.double()
    if limit and spec.matmul_dtype:  # single elements may be far off, so all are judged together
        error = torch.where(actual == expected, 0, actual - expected).norm()
        if not error <= FP8_MATMUL_ERROR * expected.nan_to_num(neginf=0).norm():
            raise WrongResultError(f"{name} is off by more than {FP8_MATMUL_ERROR} of its norm")
        return
    if len(wrong := (~torch.isclose(actual, expected, limit, limit)).nonzero()):
        first = tuple(wrong[0].tolist())
        raise WrongResultError(
            f"{name} is wrong in {len(wrong)} places; at {list(first)} it is "
            f"{actual[first]:.6g}, and should be {expected[first]:.6g} within {limit:.2g}"
        )

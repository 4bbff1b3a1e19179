"""A workload's random tensors, and the check that an output for them is right."""

import dataclasses
import math
from collections.abc import Callable
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from accel.attn.backend import AttentionBackend
from accel.attn.batch import Batch
from accel.attn.cache import KVCache
from accel.attn.spec import Layout
from accel.bench.workloads import Workload
from accel.errors import InvalidInputError
from accel.platform.base import OmniPlatform
from accel.platform.detection import get_platform

MEMORY_SHARE = 0.4  # of what is free: contenders need room for outputs and copies


class Contender(NamedTuple):
    """`plan`, if there is one, is called before `run` and timed apart."""

    run: Callable[[], Any]
    plan: Callable[[], Any] | None = None


class Problem:
    """`q` is `[tokens, heads, size]`. `k` and `v` are alike, or a cache in shuffled blocks."""

    def __init__(self, workload: Workload, platform: OmniPlatform) -> None:
        self.workload, self.device = workload, platform.get_torch_device()
        self.spec = spec = workload.spec
        self.cu_seqlens_q = [0, *accumulate(workload.query_lens)]
        self.key_starts = [0, *accumulate(workload.kv_lens)]
        self.tables: list[list[int]] = []
        key_rows: tuple[int, ...] = (self.key_starts[-1],)
        check_fits(workload, platform)
        generator = torch.Generator().manual_seed(0)
        if spec.layout is Layout.PAGED:
            self.block_size = size = platform.get_block_size([spec])
            shared = workload.shared_prefix // size
            own = [math.ceil(keys / size) - shared for keys in workload.kv_lens]
            ids = torch.randperm(shared + sum(own), generator=generator).tolist()
            cuts = pairwise(accumulate(own, initial=shared))
            self.tables, key_rows = [ids[:shared] + ids[a:b] for a, b in cuts], (len(ids), size)

        def normal(*shape: int) -> torch.Tensor:
            return torch.randn(shape, dtype=spec.dtype, device=self.device)

        # Scores of this spread make a wrongly seen key show in the output.
        self.q = 2 * normal(self.cu_seqlens_q[-1], spec.num_heads, spec.head_size)
        self.k = normal(*key_rows, spec.num_kv_heads, spec.head_size)
        self.v = normal(*key_rows, spec.num_kv_heads, spec.value_head_size)
        self.sinks = normal(spec.num_heads) if spec.has_sinks else None
        self.mask = None
        if workload.valid_keys is not None:
            valid = torch.tensor(workload.valid_keys).view(-1, 1, 1, 1)
            self.mask = (torch.arange(workload.kv_lens[0]) < valid).to(self.device)

    @property
    def dense(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        count = len(self.workload.kv_lens)
        q, k, v = (x.unflatten(0, (count, -1)) for x in (self.q, self.k, self.v))
        return q, k, v

    @cached_property
    def padded_tables(self) -> torch.Tensor:
        width = max(map(len, self.tables))
        return torch.tensor([row + row[-1:] * (width - len(row)) for row in self.tables]).int()

    def through(self, backend: AttentionBackend) -> Contender:
        workload, sinks = self.workload, self.sinks
        if self.spec.layout is Layout.DENSE:
            q, k, v = self.dense
            return Contender(lambda: backend.run(q, k, v, self.mask, sinks=sinks))
        inputs: tuple[Any, ...] = (self.q, self.k, self.v)
        paging: dict[str, Any] = {}
        if self.tables:
            inputs = (self.q, None, None, KVCache(self.k, self.v))
            paging = {"block_tables": self.padded_tables, "new_kv_lens": [0] * len(self.tables)}

        def plan() -> None:
            batch = Batch(query_lens=workload.query_lens, kv_lens=workload.kv_lens, **paging)
            self.latest_plan = backend.plan(batch)

        return Contender(lambda: self.latest_plan.run(*inputs, sinks=sinks), plan)

    def error(self, result: Any) -> float:
        """The worst relative error, over the first, middle and last query of three sequences."""
        out = (result[0] if isinstance(result, tuple) else result).flatten(0, -3)
        errors = [
            (out[row].cpu().double() - right).norm() / right.norm().clamp(min=1e-6)
            for row, right in self._samples.items()
        ]
        return float(torch.stack(errors).nan_to_num(math.inf).max())

    @cached_property
    def _samples(self) -> dict[int, torch.Tensor]:
        def three(count: int) -> set[int]:
            return {0, count // 2, count - 1}

        unmasked = {"attn_type": "encoder", "window": None, "has_mask": False, "return_lse": False}
        plain = {"layout": Layout.DENSE, "block_size": None, "dtype": torch.float64, **unmasked}
        spec = dataclasses.replace(self.spec, **plain)  # type: ignore[arg-type]
        reference = get_platform("cpu").get_attn_backend(spec, "REFERENCE")
        sinks = None if self.sinks is None else self.sinks.cpu()
        samples = {}
        for i in three(len(self.workload.kv_lens)):
            rows = self.tables[i] if self.tables else slice(*self.key_starts[i : i + 2])
            k, v = (x[rows].flatten(0, -3).cpu().double()[None] for x in (self.k, self.v))
            begins, ends = self._visible(i)
            for query in three(len(begins)):
                row, seen = self.cu_seqlens_q[i] + query, slice(begins[query], ends[query])
                q = self.q[row].cpu().double()[None, None]
                samples[row] = reference.run(q, k[:, seen], v[:, seen], sinks=sinks)[0, 0]
        return samples

    def _visible(self, sequence: int) -> tuple[Any, Any]:
        """The range of keys that each of its queries sees."""
        workload, spec = self.workload, self.spec
        queries, keys = workload.query_lens[sequence], workload.kv_lens[sequence]
        reach = min(spec.window or queries + keys, queries + keys)
        positions = np.arange(keys - queries, keys)
        valid = (workload.valid_keys or workload.kv_lens)[sequence]
        ends = (positions + (1 if spec.is_causal else reach)).clip(0, valid)
        return (positions - reach + 1).clip(0, ends), ends

    def least_work(self) -> tuple[int, int]:
        """The arithmetic, and the bytes read or written, that no kernel can avoid."""
        spans = [self._visible(i) for i in range(len(self.workload.kv_lens))]
        scores = sum(int((ends - begins).sum()) for begins, ends in spans)
        keys = sum(int(ends[-1] - begins[0]) for begins, ends in spans)
        shared = sum(
            max(self.workload.shared_prefix - int(begins[0]), 0) for begins, _ in spans[1:]
        )
        spec = self.spec
        flops = 2 * spec.num_heads * (spec.head_size + spec.value_head_size) * scores
        return flops, _bytes(self.workload, keys - shared)


def check_fits(workload: Workload, platform: OmniPlatform) -> None:
    spec = workload.spec
    size = platform.get_block_size([spec]) if spec.layout is Layout.PAGED else 1
    shared = workload.shared_prefix // size
    blocks = shared + sum(-(-keys // size) - shared for keys in workload.kv_lens)
    if (needed := _bytes(workload, blocks * size)) > platform.get_free_memory() * MEMORY_SHARE:
        raise InvalidInputError(
            f"{workload.name} needs {needed / 2**30:.1f} GiB, too much for the free memory"
        )


def _bytes(workload: Workload, keys: int) -> int:
    spec = workload.spec
    rows = sum(workload.query_lens) * spec.num_heads + keys * spec.num_kv_heads
    return rows * (spec.head_size + spec.value_head_size) * spec.dtype.itemsize

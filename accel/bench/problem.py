"""A workload's random tensors, and the check that an output for them is right."""

import math
from collections.abc import Callable
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch

from accel.attn.backend import AttentionBackend
from accel.attn.batch import Batch
from accel.attn.cache import CacheFormat, KVCache
from accel.attn.mask import Spans, Visibility
from accel.attn.quantize import dequantize, quantize
from accel.attn.spec import AttentionSpec, Layout
from accel.bench.patterns import pattern_bytes, patterns_for
from accel.bench.workloads import Workload
from accel.errors import InvalidInputError
from accel.platform.base import OmniPlatform
from accel.platform.detection import get_platform

KV_SCALE = 1 / 32  # fits normal values into either 8-bit type
MEMORY_SHARE = 0.4  # of what is free: contenders need room for outputs and copies


class Contender(NamedTuple):
    """`plan`, if there is one, is called before `run` and timed apart."""

    run: Callable[[], Any]
    plan: Callable[[], Any] | None = None


class Problem:
    """`q` is `[tokens, heads, size]`. `k` and `v` are alike, or a cache in shuffled blocks.

    A quantised cache holds its values over `scale`. A latent `v` is a view of `k`.
    """

    def __init__(self, workload: Workload, platform: OmniPlatform) -> None:
        self.workload, self.device = workload, platform.get_torch_device()
        self.spec = spec = workload.spec
        self._checker = platform if platform.supports_float64() else get_platform("cpu")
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
        self.scale = torch.tensor(KV_SCALE, device=self.device)

        def stored(size: int) -> torch.Tensor:
            rows = normal(*key_rows, spec.num_kv_heads, size)
            return quantize(rows, self.scale, spec.kv_dtype) if spec.kv_dtype else rows

        self.k = stored(spec.head_size)
        self.v = (
            self.k[..., : spec.value_head_size] if spec.latent else stored(spec.value_head_size)
        )
        self._patterns = patterns_for(workload, generator)
        spans = Batch(query_lens=workload.query_lens, spans=workload.spans).spans
        self._spans = None if spans is None else Spans(spans)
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

    @cached_property
    def patterns(self) -> dict[str, torch.Tensor]:
        """A tree's `mask`, `key_indices`, `alibi_slopes` and `block_mask`, on the device."""
        return {name: x.to(self.device) for name, x in self._patterns.items()}

    def through(self, backend: AttentionBackend) -> Contender:
        workload, spec = self.workload, self.spec
        given: dict[str, Any] = {**self.patterns, "sinks": self.sinks}
        v = None if spec.latent else self.v
        if spec.layout is Layout.DENSE:
            q, k, dense_v = self.dense
            if "key_indices" in given:
                given["key_indices"] = given["key_indices"].unflatten(0, q.shape[:2])
            v = None if spec.latent else dense_v
            return Contender(partial(backend.run, q, k, v, self.mask, **given))
        inputs: tuple[Any, ...] = (self.q, self.k, v)
        fields: dict[str, Any] = {"spans": workload.spans}
        if self.tables:
            scales = [self.scale] * (1 if spec.latent else 2) if spec.kv_dtype else []
            inputs = (self.q, None, None, KVCache(self.k, v, *scales))
            fields |= {"block_tables": self.padded_tables, "new_kv_lens": [0] * len(self.tables)}

        def plan() -> None:
            batch = Batch(query_lens=workload.query_lens, kv_lens=workload.kv_lens, **fields)
            self.latest_plan = backend.plan(batch)

        return Contender(lambda: self.latest_plan.run(*inputs, **given), plan)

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

        spec = self.spec
        kept = "num_heads", "num_kv_heads", "head_size", "value_head_size", "scale", "softcap"
        plain = AttentionSpec(
            **{name: getattr(spec, name) for name in kept},
            attn_type="encoder",
            layout=Layout.DENSE,
            dtype=torch.float64,
            has_mask=True,
            has_sinks=True,
        )
        reference = self._checker.get_attn_backend(plain, "REFERENCE")
        device = reference.device
        sinks = None if self.sinks is None else self.sinks.to(device)
        samples = {}
        for i in three(len(self.workload.kv_lens)):
            k, v = (self._rows(store, i, device)[None] for store in (self.k, self.v))
            begins, ends = self._visible(i)
            for query in three(len(begins)):
                row, seen = self.cu_seqlens_q[i] + query, slice(begins[query], ends[query])
                q, bias = self.q[row].to(device).double(), self._bias(i, query)[..., seen]
                inputs = q[None, None], k[:, seen], v[:, seen], bias.to(device)
                samples[row] = reference.run(*inputs, sinks=sinks)[0, 0].cpu()
        return samples

    def _rows(self, store: torch.Tensor, sequence: int, device: torch.device) -> torch.Tensor:
        """Its keys or values, exactly."""
        starts = self.key_starts[sequence : sequence + 2]
        own = store[self.tables[sequence] if self.tables else slice(*starts)]
        rows = own.flatten(0, -3).to(device)
        if self.spec.kv_dtype:
            return dequantize(rows, self.scale.to(device), torch.float64)
        return rows.double()

    def _bias(self, sequence: int, query: int) -> torch.Tensor:
        """`[heads, 1, keys]`: what the patterns add to one query's scores."""
        queries, keys = self.workload.query_lens[sequence], self.workload.kv_lens[sequence]
        given, row, j = self._patterns, self.cu_seqlens_q[sequence] + query, torch.arange(keys)
        bias = torch.zeros(self.spec.num_heads, keys, dtype=torch.float64)
        if "alibi_slopes" in given:
            bias -= given["alibi_slopes"].double()[:, None] * (query + keys - queries - j).abs()
        if "mask" in given:
            columns = j - (keys - queries)
            bias[:, (columns >= 0) & ~given["mask"][row, columns.clamp(min=0)]] = -math.inf
        if "key_indices" in given:
            bias[:, ~torch.isin(j, given["key_indices"][row])] = -math.inf
        if size := self.spec.sparse_block:
            bias[~given["block_mask"][sequence, :, query // size][:, j // size]] = -math.inf
        return bias[:, None]

    def _visible(self, sequence: int) -> tuple[Any, Any]:
        """The range of keys that each of its queries sees."""
        workload = self.workload
        queries, keys = workload.query_lens[sequence], workload.kv_lens[sequence]
        positions = np.arange(keys - queries, keys)
        valid = (workload.valid_keys or workload.kv_lens)[sequence]
        spans = () if self._spans is None else self._spans.around(sequence, positions)
        return Visibility.of(self.spec).key_range(positions, valid, *spans)

    def least_work(self) -> tuple[int, int]:
        """The arithmetic, and the bytes read or written, that no kernel can avoid."""
        spec, workload = self.spec, self.workload
        ranges = [self._visible(i) for i in range(len(workload.kv_lens))]
        most = workload.top_k if spec.has_key_indices else max(workload.kv_lens)
        counts = [int((ends - begins).clip(max=most).sum()) for begins, ends in ranges]
        reaches = [int(ends[-1] - begins[0]) for begins, ends in ranges]
        keys, scores = sum(map(min, reaches, counts)), float(sum(counts))
        if not spec.has_key_indices:
            keys -= sum(max(workload.shared_prefix - int(begins[0]), 0) for begins, _ in ranges[1:])
        if spec.sparse_block:
            scores *= float(self._patterns["block_mask"].float().mean())
        flops = 2 * spec.num_heads * (spec.head_size + spec.value_head_size) * int(scores)
        return flops, _bytes(workload, keys)


def check_fits(workload: Workload, platform: OmniPlatform) -> None:
    spec = workload.spec
    size = platform.get_block_size([spec]) if spec.layout is Layout.PAGED else 1
    shared = workload.shared_prefix // size
    blocks = shared + sum(-(-keys // size) - shared for keys in workload.kv_lens)
    needed = _bytes(workload, blocks * size) + pattern_bytes(workload)
    if needed > platform.get_free_memory() * MEMORY_SHARE:
        raise InvalidInputError(
            f"{workload.name} needs {needed / 2**30:.1f} GiB, too much for the free memory"
        )


def _bytes(workload: Workload, keys: int) -> int:
    spec = workload.spec
    query_bytes = spec.num_heads * (spec.head_size + spec.value_head_size) * spec.dtype.itemsize
    key_bytes = CacheFormat.of(spec, 1, torch.device("cpu")).token_bytes
    return sum(workload.query_lens) * query_bytes + keys * key_bytes

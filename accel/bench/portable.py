"""Timing on any platform, and the peer that every platform has: torch's own attention."""

import pkgutil
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F

from accel.attn.capabilities import Feature
from accel.attn.spec import Layout
from accel.bench.problem import Contender, Problem
from accel.platform.base import OmniPlatform

Peer = Callable[[Problem], Contender | None]  # `None`: it has no call for this workload
MAX_PADDED_ELEMENTS = 1 << 29
LEAST_REPEATS, ENOUGH_SECONDS = 3, 0.25  # a slow call is not repeated as often


class Bench:
    """A platform's way to time a call, and its peers. A vendor's subclass adds its own.

    Attributes:
        peer_features: what a peer knows beyond windows, padding and another value size.
        compiling_peers: those that compile when first called.
    """

    repeats = 5
    rounds = 3  # the best of which counts
    is_accelerator = False
    peer_features: ClassVar[Mapping[str, Collection[Feature]]] = {}
    compiling_peers: ClassVar[Collection[str]] = ()

    def __init__(self, platform: OmniPlatform) -> None:
        self.platform = platform

    def peers(self) -> Mapping[str, Peer]:
        return {"torch": torch_attention}

    def device_us(self, call: Callable[[], Any]) -> float:
        """The median time until the work is done."""
        return self.host_us(lambda: (call(), self.platform.synchronize()))

    def host_us(self, call: Callable[[], Any]) -> float:
        """The median time until the call returns, starting from an idle device."""
        times = []
        for _ in self.turns():
            self.platform.synchronize()
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return statistics.median(times) * 1e6

    def turns(self) -> Iterator[int]:
        """Up to `repeats`, for a loop that waits for the device each time."""
        end = time.perf_counter() + ENOUGH_SECONDS
        for turn in range(self.repeats):
            if turn < LEAST_REPEATS or time.perf_counter() < end:
                yield turn


def bench_for(platform: OmniPlatform) -> Bench:
    bench: Bench = pkgutil.resolve_name(platform.bench_class)(platform)
    return bench


def torch_attention(problem: Problem) -> Contender | None:
    """`scaled_dot_product_attention`; for uneven lengths or a cache, on a padded copy."""
    spec, workload, device = problem.spec, problem.workload, problem.device
    sizes = workload.descriptor
    count, queries, keys = sizes.sequences, sizes.max_query_len, sizes.max_kv_len
    is_plain = not spec.is_causal or (queries == keys and problem.mask is None)
    if spec.layout is Layout.DENSE and spec.window is None and is_plain:
        return Contender(partial(_sdpa, *problem.dense, problem.mask, spec.is_causal))
    if count * keys * max(queries, spec.num_kv_heads * spec.head_size) > MAX_PADDED_ELEMENTS:
        return None

    query_lens, kv_lens = (
        torch.tensor(x, device=device)[:, None] for x in (workload.query_lens, workload.kv_lens)
    )
    i, j = torch.arange(queries, device=device), torch.arange(keys, device=device)
    ahead = j - (i.minimum(query_lens - 1) + kv_lens - query_lens)[..., None]
    mask = (j < kv_lens)[:, None] & (ahead.abs() < min(spec.window or 2**30, 2**30))
    mask = (mask & (ahead <= 0) if spec.is_causal else mask)[:, None]
    mask = mask if problem.mask is None else mask & problem.mask
    if spec.layout is Layout.DENSE:
        return Contender(partial(_sdpa, *problem.dense, mask, False))

    def rows(starts: list[int], index: torch.Tensor, lens: torch.Tensor) -> torch.Tensor:
        return torch.tensor(starts[:-1], device=device)[:, None] + index.minimum(lens - 1)

    query_rows, real = (
        rows(problem.cu_seqlens_q, i, query_lens),
        (i < query_lens).flatten().nonzero()[:, 0],
    )
    places = (
        problem.padded_tables.to(device) if problem.tables else rows(problem.key_starts, j, kv_lens)
    )

    def run() -> torch.Tensor:
        k, v = (x[places].flatten(1, -3)[:, :keys] for x in (problem.k, problem.v))
        return _sdpa(problem.q[query_rows], k, v, mask, False).flatten(0, 1)[real]

    return Contender(run)


def _sdpa(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None, is_causal: bool
) -> torch.Tensor:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    is_grouped = q.shape[1] != k.shape[1]
    out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, enable_gqa=is_grouped)
    return out.transpose(1, 2)

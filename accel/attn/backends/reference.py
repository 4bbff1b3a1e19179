"""The meaning of attention, written out in float64. It shares no arithmetic with any backend."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import torch

from accel.attn.backend import AttentionBackend
from accel.attn.capabilities import Capabilities, Feature
from accel.attn.descriptor import BatchDescriptor
from accel.attn.impl import AttentionImpl, DenseKernel
from accel.attn.inputs import AttentionInputs
from accel.attn.metadata import AttentionMetadata
from accel.attn.spec import AttentionSpec, Layout
from accel.utils.tensors import Result

SCORES_AT_ONCE = 2**24


class ReferenceBackend(AttentionBackend):
    name = "REFERENCE"
    capabilities = Capabilities(by_name_only=True, features=set(Feature) - {Feature.DEVICE_VALUES})

    def build_dense(self, descriptor: BatchDescriptor) -> DenseKernel:
        return partial(_dense, self.spec)

    def build_varlen(self, metadata: AttentionMetadata) -> AttentionImpl:
        return _ReferenceImpl(metadata)


class HostReferenceBackend(ReferenceBackend):
    """For a device that lacks float64, or would quietly use float32: it computes on the host."""

    capabilities = ReferenceBackend.capabilities

    def build_dense(self, descriptor: BatchDescriptor) -> DenseKernel:
        return partial(_on_host, super().build_dense(descriptor))

    def build_varlen(self, metadata: AttentionMetadata) -> AttentionImpl:
        return _HostReferenceImpl(metadata)


@dataclass(frozen=True)
class _Sequence:
    """One sequence's part of a call. `k` and `v` start at position `skipped`."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    skipped: int = 0
    mask: torch.Tensor | None = None  # [heads, queries, keys]
    block_mask: torch.Tensor | None = None  # [heads, query blocks, key blocks]
    tree: torch.Tensor | None = None  # [queries, width]
    key_indices: torch.Tensor | None = None  # [queries, k]
    spans: Sequence[tuple[int, int]] = ()


class _ReferenceImpl(AttentionImpl):
    def forward(self, inputs: AttentionInputs) -> Result:
        q, k, v, cache = inputs.q, inputs.k, inputs.v, inputs.cache
        metadata, spec = self.metadata, self.metadata.spec
        parts = []
        first_query = first_key = 0
        lengths = zip(metadata.query_lens.tolist(), metadata.kv_lens.tolist(), strict=True)
        for i, (queries, keys) in enumerate(lengths):
            spans = () if metadata.spans is None else metadata.spans.by_sequence[i]
            skipped = _forgotten_keys(spec, keys - queries, spans)
            index = torch.arange(skipped, keys, device=q.device)
            if spec.layout is Layout.PAGED:
                table = torch.tensor(metadata.tables[i], dtype=torch.int64, device=q.device)
                place: tuple[torch.Tensor, ...] = (
                    table[index // metadata.block_size],
                    index % metadata.block_size,
                )
            else:
                place = (index + first_key,)
            own_k, own_v = k[place].double(), v[place].double()
            if cache is not None and cache.key_scale is not None:
                value_scale = cache.key_scale if cache.value_scale is None else cache.value_scale
                own_k = own_k * cache.key_scale.detach().to(q.device).reshape(-1, 1)
                own_v = own_v * value_scale.detach().to(q.device).reshape(-1, 1)
            own = inputs.rows(slice(first_query, first_query + queries))
            sequence = _Sequence(
                own.q,
                own_k,
                own_v,
                skipped,
                tree=own.mask,
                key_indices=own.key_indices,
                spans=spans,
            )
            parts.append(_attend(spec, sequence, inputs))
            first_query, first_key = first_query + queries, first_key + keys
        no_keys, no_values = (q.new_empty(0, *x.shape[-2:]) for x in (k, v))
        parts.append(_attend(spec, _Sequence(q[first_query:], no_keys, no_values), inputs))
        outs, lses = zip(*parts, strict=True)
        return torch.cat(outs), torch.cat(lses)


class _HostReferenceImpl(_ReferenceImpl):
    def forward(self, inputs: AttentionInputs) -> Result:
        return _on_host(super().forward, inputs)


def _on_host(kernel: DenseKernel, inputs: AttentionInputs) -> Result:
    given = {field.name: getattr(inputs, field.name) for field in fields(inputs)}
    moved: dict[str, Any] = {name: x.cpu() for name, x in given.items() if torch.is_tensor(x)}
    out, lse = kernel(replace(inputs, **moved))
    return out.to(inputs.q.device), None if lse is None else lse.float().to(inputs.q.device)


def _forgotten_keys(spec: AttentionSpec, p: int, spans: Sequence[tuple[int, int]]) -> int:
    """How many keys may be gone from the cache, when the first query stands at `p`."""
    behind_window = p - spec.window + 1 if spec.window else 0
    count = max(behind_window, p - p % spec.chunk if spec.chunk else 0)
    for start, end in spans:
        if start <= p < end:
            count = min(count, max(start, behind_window) if spec.window_in_spans else start)
    return max(count, 0)


def _dense(spec: AttentionSpec, inputs: AttentionInputs) -> Result:
    q, k, v, mask, block_mask = inputs.q, inputs.k, inputs.v, inputs.mask, inputs.block_mask
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    if mask is not None:
        if mask.requires_grad:  # or each head's gradient is rounded by itself
            mask = mask.double()
        mask = mask.expand(batch, heads, queries, keys)
    if block_mask is not None and (size := spec.sparse_block):
        block_mask = block_mask.expand(
            batch, heads, *(math.ceil(n / size) for n in (queries, keys))
        )
    given = {"mask": mask, "block_mask": block_mask, "key_indices": inputs.key_indices}
    parts = []
    for i in range(batch):
        own: dict[str, Any] = {name: x[i] for name, x in given.items() if x is not None}
        parts.append(_attend(spec, _Sequence(q[i], k[i], v[i], **own), inputs))
    outs, lses = zip(*parts, strict=True)
    return torch.stack(outs), torch.stack(lses)


def _attend(
    spec: AttentionSpec, sequence: _Sequence, inputs: AttentionInputs
) -> tuple[torch.Tensor, torch.Tensor]:
    q, mask, sinks, slopes = sequence.q, sequence.mask, inputs.sinks, inputs.alibi_slopes
    n, m, heads = len(q), sequence.skipped + len(sequence.k), spec.num_heads
    k, v = sequence.k.double(), sequence.v.double()
    groups = spec.num_kv_heads, spec.group_size  # consecutive heads share a KV head
    sink = torch.full((heads,), -math.inf, device=q.device) if sinks is None else sinks
    j = torch.arange(sequence.skipped, m, device=q.device)
    outs, lses = [], []
    for i in torch.arange(n, device=q.device).split(SCORES_AT_ONCE // (heads * len(j) + 1) + 1):
        products = torch.einsum("igrd,jgd->grij", q[i].double().unflatten(1, groups), k)
        scores = spec.scale * products.flatten(0, 1)
        if spec.softcap is not None:
            scores = spec.softcap * torch.tanh(scores / spec.softcap)
        if slopes is not None:
            scores = scores - slopes.double()[:, None, None] * (i[:, None] + m - n - j).abs()
        if mask is not None and mask.is_floating_point():
            scores = scores + mask[:, i].double()
        scores = scores.masked_fill(~_visible(spec, sequence, i, j), -math.inf)
        logits = torch.cat([scores, sink.double()[:, None, None].expand(heads, len(i), 1)], -1)
        is_masked = (logits == -math.inf).all(-1, keepdim=True)
        logits = logits.masked_fill(is_masked, 0)
        weights = logits.softmax(-1).masked_fill(is_masked, 0)[..., :-1]
        outs.append(torch.einsum("grij,jgd->igrd", weights.unflatten(0, groups), v).flatten(1, 2))
        lses.append(logits.logsumexp(-1).masked_fill(is_masked[..., 0], -math.inf).T)
    return torch.cat(outs).to(q.dtype), torch.cat(lses)


def _visible(
    spec: AttentionSpec, sequence: _Sequence, i: torch.Tensor, j: torch.Tensor
) -> torch.Tensor:
    """Whether query `i` sees the key at position `j`. It broadcasts to `[heads, i, j]`."""
    n, m = len(sequence.q), sequence.skipped + len(sequence.k)
    p = i[:, None] + m - n
    visible = (j <= p) if spec.is_causal else torch.ones_like(j <= p)
    window = min(spec.window or n + m, n + m)
    visible = visible & ((p - j).abs() < window)
    if spec.chunk is not None:
        chunk = min(spec.chunk, n + m + 1)
        visible = visible & (j // chunk == p // chunk)
    for start, end in sequence.spans:
        in_span = (start <= p) & (p < end) & (start <= j) & (j < end)
        visible = visible | (in_span & (p - j < window) if spec.window_in_spans else in_span)
    if (tree := sequence.tree) is not None:
        is_own = j >= m - n
        visible[:, is_own] &= tree[i][:, j[is_own] - (m - n)]
    if sequence.key_indices is not None:
        for row, indices in zip(visible, sequence.key_indices[i], strict=True):
            row &= torch.isin(j, indices)
    if (blocks := sequence.block_mask) is not None and (size := spec.sparse_block):
        visible = visible & blocks[:, i // size][:, :, j // size]
    if (mask := sequence.mask) is not None and mask.dtype is torch.bool:
        visible = visible & mask[:, i]
    return visible

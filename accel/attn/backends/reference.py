"""The meaning of attention, written out in float64. It shares no arithmetic with any backend."""

import math
from dataclasses import fields, replace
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


class _ReferenceImpl(AttentionImpl):
    def forward(self, inputs: AttentionInputs) -> Result:
        q, k, v, sinks = inputs.q, inputs.k, inputs.v, inputs.sinks
        metadata, spec = self.metadata, self.metadata.spec
        parts = []
        first_query = first_key = 0
        for i, (queries, keys) in enumerate(
            zip(metadata.query_lens, metadata.kv_lens, strict=True)
        ):
            # Keys behind the first query's window may be gone from the cache.
            unseen = max(0, int(keys - queries) - spec.window + 1) if spec.window else 0
            index = torch.arange(unseen, int(keys), device=q.device)
            if spec.layout is Layout.PAGED:
                table = torch.tensor(metadata.tables[i], dtype=torch.int64, device=q.device)
                place: tuple[torch.Tensor, ...] = (
                    table[index // metadata.block_size],
                    index % metadata.block_size,
                )
            else:
                place = (index + int(first_key),)
            own = q[first_query : first_query + queries]
            parts.append(_sequence(spec, own, k[place], v[place], None, sinks))
            first_query, first_key = first_query + queries, first_key + keys
        padding = q[first_query:]
        no_keys = (x.new_empty(0, *x.shape[-2:]) for x in (k, v))
        parts.append(_sequence(spec, padding, next(no_keys), next(no_keys), None, sinks))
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


def _dense(spec: AttentionSpec, inputs: AttentionInputs) -> Result:
    q, k, v, mask, sinks = inputs.q, inputs.k, inputs.v, inputs.mask, inputs.sinks
    batch, queries, heads, _ = q.shape
    if mask is not None and mask.requires_grad:  # or each head's gradient is rounded by itself
        mask = mask.double()
    masks = [None] * batch if mask is None else mask.expand(batch, heads, queries, k.shape[1])
    parts = [_sequence(spec, q[i], k[i], v[i], masks[i], sinks) for i in range(batch)]
    outs, lses = zip(*parts, strict=True)
    return torch.stack(outs), torch.stack(lses)


def _sequence(
    spec: AttentionSpec,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    sinks: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    queries, keys, heads = len(q), len(k), spec.num_heads
    k, v = (x.double().repeat_interleave(spec.group_size, dim=1) for x in (k, v))
    sink = torch.full((heads,), -math.inf, device=q.device) if sinks is None else sinks
    j = torch.arange(keys, device=q.device)
    outs, lses = [], []
    for i in torch.arange(queries, device=q.device).split(SCORES_AT_ONCE // (heads * keys + 1) + 1):
        scores = spec.scale * torch.einsum("ihd,jhd->hij", q[i].double(), k)
        if spec.softcap is not None:
            scores = spec.softcap * torch.tanh(scores / spec.softcap)
        p = i[:, None] + keys - queries
        visible = (j <= p) if spec.is_causal else torch.ones_like(j <= p)
        if spec.window is not None:
            visible = visible & ((p - j).abs() < min(spec.window, queries + keys))
        if mask is not None and mask.dtype is torch.bool:
            visible = visible & mask[:, i]
        elif mask is not None:
            scores = scores + mask[:, i].double()
        scores = scores.masked_fill(~visible, -math.inf)
        logits = torch.cat([scores, sink.double()[:, None, None].expand(heads, len(i), 1)], -1)
        is_masked = (logits == -math.inf).all(-1, keepdim=True)
        logits = logits.masked_fill(is_masked, 0)
        weights = logits.softmax(-1).masked_fill(is_masked, 0)[..., :-1]
        outs.append(torch.einsum("hij,jhd->ihd", weights, v))
        lses.append(logits.logsumexp(-1).masked_fill(is_masked[..., 0], -math.inf).T)
    return torch.cat(outs).to(q.dtype), torch.cat(lses)

"""The meaning of attention, written out in float64. It shares no arithmetic with any backend."""

import math
from functools import partial

import torch

from accel.attn.backend import AttentionBackend
from accel.attn.kernel import DenseCall, Launch
from accel.attn.limits import Feature, Limits
from accel.attn.shape import Shape
from accel.attn.spec import AttentionSpec, Layout
from accel.attn.step import Step
from accel.attn.tensors import Result

SCORES_AT_ONCE = 2**24


class ReferenceBackend(AttentionBackend):
    name = "REFERENCE"
    limits = Limits(by_name_only=True, lacks=(Feature.DEVICE_VALUES,))

    def _bind(self, shape: Shape) -> DenseCall:
        return partial(_dense, self.spec)

    def _prepare(self, step: Step) -> Launch:
        return _ReferenceLaunch(step)


class _ReferenceLaunch(Launch):
    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> Result:
        step, spec = self.step, self.step.spec
        parts = []
        first_query = first_key = 0
        for i, (queries, keys) in enumerate(zip(step.query_lens, step.kv_lens, strict=True)):
            # Keys behind the first query's window may be gone from the cache.
            unseen = max(0, int(keys - queries) - spec.window + 1) if spec.window else 0
            index = torch.arange(unseen, int(keys), device=q.device)
            if spec.layout is Layout.PAGED:
                table = torch.tensor(step.tables[i], dtype=torch.int64, device=q.device)
                place: tuple[torch.Tensor, ...] = (
                    table[index // step.block_size],
                    index % step.block_size,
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


def _dense(
    spec: AttentionSpec,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    sinks: torch.Tensor | None,
    out: torch.Tensor | None,
) -> Result:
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
        blind = (logits == -math.inf).all(-1, keepdim=True)
        logits = logits.masked_fill(blind, 0)
        weights = logits.softmax(-1).masked_fill(blind, 0)[..., :-1]
        outs.append(torch.einsum("hij,jhd->ihd", weights, v))
        lses.append(logits.logsumexp(-1).masked_fill(blind[..., 0], -math.inf).T)
    return torch.cat(outs).to(q.dtype), torch.cat(lses)

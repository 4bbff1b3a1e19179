"""Dense attention a chunk of queries at a time, so that no score matrix or mask is ever whole."""

import math
from functools import partial
from typing import Protocol

import torch
from torch.utils.checkpoint import checkpoint

from accel.attn.inputs import AttentionInputs
from accel.attn.mask import Visibility, restrict, to_bias
from accel.attn.merge import add_sinks, normalise
from accel.attn.results import empty_result
from accel.attn.spec import AttentionSpec
from accel.utils.tensors import Result, accumulator_dtype, wants_grad

CHUNK_ELEMENTS = 2**22  # scores or mask entries held at once
MIN_CHUNK_ROWS = 16
SKIPPING_CHUNK_ROWS = 256  # narrow chunks skip more of what a window or causality hides


class FusedKernel(Protocol):
    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        bias: torch.Tensor | None,
        is_causal: bool,
        needs_lse: bool,
    ) -> Result:
        """Tensors are `[batch, heads, tokens, size]`, and keys may have fewer heads.

        `is_causal` comes only with equal lengths and no bias. Every row of the bias shows a key.
        """


def attend_dense(
    spec: AttentionSpec,
    fused: FusedKernel | None,
    inputs: AttentionInputs,
    kv_lens: torch.Tensor | None = None,
) -> Result:
    """`kv_lens`, if given, says how many of each row's keys are real; the rest must be finite."""
    q, k, v, mask, sinks = inputs.q, inputs.k, inputs.v, inputs.mask, inputs.sinks
    queries, keys = q.shape[1], k.shape[1]
    needs_lse = spec.return_lse or sinks is not None
    needs_grad = spec.requires_grad and wants_grad(q, k, v, mask, sinks)
    # Fused kernels have no softcap, and no gradient through the log-sum-exp or the mask.
    if spec.softcap or spec.scale <= 0 or (needs_grad and (needs_lse or wants_grad(mask))):
        fused = None
    is_causal = spec.is_causal and queries > 1
    window = spec.window if spec.window and spec.window < max(queries, keys) else None
    is_plain = mask is None and kv_lens is None and window is None

    if fused and is_plain and (not is_causal or queries == keys):
        out, lse = _call(fused, q, k, v, None, is_causal, needs_lse)
    else:
        chunk = partial(_attend_chunk, spec, fused, needs_lse)
        rows = _chunk_rows(q, keys, mask, fused is not None, is_causal, window)
        if rows >= queries:
            out, lse = chunk(q, k, v, mask, kv_lens, 0, queries)
        else:
            if needs_grad:  # recomputed on the way back, or every chunk's scores would be kept
                chunk = partial(checkpoint, chunk, use_reentrant=False)
            # Filled in place: pieces kept between the chunks' temporaries would fragment the heap.
            out = q.new_empty(*q.shape[:-1], v.shape[-1])
            lse = q.new_empty(q.shape[:-1], dtype=accumulator_dtype(q.dtype)) if needs_lse else None
            # So would temporaries that grow, so the last chunk, with the most keys, goes first.
            for first in reversed(range(0, queries, rows)):
                end = min(first + rows, queries)
                out[:, first:end], chunk_lse = chunk(q, k, v, mask, kv_lens, first, end)
                if lse is not None and chunk_lse is not None:
                    lse[:, first:end] = chunk_lse
    if sinks is not None:
        assert lse is not None
        return add_sinks(out, lse, sinks)
    return out, lse


def _chunk_rows(
    q: torch.Tensor,
    keys: int,
    mask: torch.Tensor | None,
    is_fused: bool,
    is_causal: bool,
    window: int | None,
) -> int:
    batch, queries, heads, _ = q.shape
    skips = is_causal or window is not None
    if is_fused and not skips and (mask is None or mask.shape[2] == 1):
        return queries
    planes = batch * (heads if not is_fused else 1 if mask is None else mask.shape[1])
    span = keys if window is None else min(keys, 2 * window + SKIPPING_CHUNK_ROWS)
    least = SKIPPING_CHUNK_ROWS // 2 if is_fused and planes == batch else MIN_CHUNK_ROWS
    rows = max(least, CHUNK_ELEMENTS // (planes * span))
    return min(rows, SKIPPING_CHUNK_ROWS) if skips else rows


def _attend_chunk(
    spec: AttentionSpec,
    fused: FusedKernel | None,
    needs_lse: bool,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    kv_lens: torch.Tensor | None,
    first: int,
    end: int,
) -> Result:
    """Queries `first` to `end`, over the keys that any of them can see."""
    queries, keys = q.shape[1], k.shape[1]
    visibility = Visibility.of(spec)
    begin = visibility.first_key(first + keys - queries) if kv_lens is None else 0
    _, stop = visibility.key_range(end - 1 + keys - queries, keys)
    q, k, v = q[:, first:end], k[:, begin:stop], v[:, begin:stop]
    if begin >= stop:
        return empty_result(spec, q, None, k, v, mask)

    if mask is not None:
        mask = mask[:, :, first:end] if mask.shape[2] > 1 else mask
        mask = mask[..., begin:stop] if mask.shape[3] > 1 else mask.expand(-1, -1, -1, stop - begin)
    differs_by_row = visibility.hides_earlier(keys) or visibility.hides_later(queries)
    if differs_by_row or kv_lens is not None:
        lens = keys if kv_lens is None else kv_lens.view(-1, 1, 1, 1)
        columns = torch.arange(begin, stop, device=q.device).view(1, 1, 1, -1)
        rows = torch.arange(first, end if differs_by_row else first + 1, device=q.device)
        positions = rows.view(1, 1, -1, 1) + (lens - queries)
        mask = restrict(mask, visibility.mask(positions, columns, lens))

    if mask is None and fused:
        return _call(fused, q, k, v, None, False, needs_lse)
    if mask is None or (fused is None and mask.dtype is torch.bool):
        return _arithmetic(spec, q, k, v, mask)
    bias = to_bias(mask, q.dtype)
    q = bias.prepare_queries(q)
    if fused is None:
        out, lse = _arithmetic(spec, q, k, v, bias.values)
    else:
        out, lse = _call(fused, q, k, v, bias.values, False, needs_lse)
    return bias.correct_output(out), None if lse is None else bias.correct_lse(lse)


def _call(
    fused: FusedKernel,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    bias: torch.Tensor | None,
    is_causal: bool,
    needs_lse: bool,
) -> Result:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out, lse = fused(q, k, v, bias, is_causal, needs_lse)
    return out.transpose(1, 2), lse.transpose(1, 2) if needs_lse and lse is not None else None


def _arithmetic(
    spec: AttentionSpec,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
) -> Result:
    exact = accumulator_dtype(q.dtype)
    groups = (spec.num_kv_heads, spec.group_size)
    scaled = q.to(exact).unflatten(2, groups) * spec.scale
    scores = torch.einsum("bigrd,bjgd->bgrij", scaled, k.to(exact)).flatten(1, 2)
    if spec.softcap is not None:
        scores = torch.tanh(scores / spec.softcap) * spec.softcap
    if mask is not None:
        is_bool = mask.dtype is torch.bool
        scores = torch.where(mask, scores, -math.inf) if is_bool else scores + mask
    weights, lse = normalise(scores)
    out = torch.einsum("bgrij,bjgd->bigrd", weights.to(exact).unflatten(1, groups), v.to(exact))
    return out.flatten(2, 3).to(q.dtype), lse.transpose(1, 2)

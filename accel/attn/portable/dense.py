"""Dense attention a band of queries at a time, so that no score matrix or mask is ever whole."""

import math
from functools import partial
from typing import Protocol

import torch
from torch.utils.checkpoint import checkpoint

from accel.attn.merge import add_sinks, normalise
from accel.attn.results import without_keys
from accel.attn.spec import AttentionSpec
from accel.attn.tensors import Result, accumulator_dtype, wants_grad

BAND_ELEMENTS = 2**22  # scores or mask entries held at once
MIN_BAND_ROWS = 16
SKIPPING_BAND_ROWS = 256  # narrow bands skip more of what a window or causality hides
SWAMPING_BIAS = -1e30  # added to any score, it leaves nothing of the score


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
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    sinks: torch.Tensor | None,
    kv_lens: torch.Tensor | None,
) -> Result:
    """`kv_lens`, if given, says how many of each row's keys are real; the rest must be finite."""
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
        band = partial(_attend_band, spec, fused, is_causal, window, needs_lse)
        rows = _band_rows(q, keys, mask, fused is not None, is_causal, window)
        if rows >= queries:
            out, lse = band(q, k, v, mask, kv_lens, 0, queries)
        else:
            if needs_grad:  # recomputed on the way back, or every band's scores would be kept
                band = partial(checkpoint, band, use_reentrant=False)
            # Filled in place: pieces kept between the bands' temporaries would fragment the heap.
            out = q.new_empty(*q.shape[:-1], v.shape[-1])
            lse = q.new_empty(q.shape[:-1], dtype=accumulator_dtype(q.dtype)) if needs_lse else None
            # So would temporaries that grow, so the last band, with the most keys, goes first.
            for first in reversed(range(0, queries, rows)):
                end = min(first + rows, queries)
                out[:, first:end], band_lse = band(q, k, v, mask, kv_lens, first, end)
                if lse is not None and band_lse is not None:
                    lse[:, first:end] = band_lse
    if sinks is not None:
        assert lse is not None
        return add_sinks(out, lse, sinks)
    return out, lse


def _band_rows(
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
    span = keys if window is None else min(keys, 2 * window + SKIPPING_BAND_ROWS)
    least = SKIPPING_BAND_ROWS // 2 if is_fused and planes == batch else MIN_BAND_ROWS
    rows = max(least, BAND_ELEMENTS // (planes * span))
    return min(rows, SKIPPING_BAND_ROWS) if skips else rows


def _attend_band(
    spec: AttentionSpec,
    fused: FusedKernel | None,
    is_causal: bool,
    window: int | None,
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
    begin, stop = 0, keys
    if window is not None and kv_lens is None:
        begin = max(0, first + keys - queries - window + 1)
    if is_causal or window is not None:
        stop = max(0, min(keys, end + keys - queries + (0 if is_causal else (window or 1) - 1)))
    q, k, v = q[:, first:end], k[:, begin:stop], v[:, begin:stop]
    if begin >= stop:
        return without_keys(spec, q, None, k, v, mask)

    visible = None
    if is_causal or window is not None or kv_lens is not None:
        lens = keys if kv_lens is None else kv_lens.view(-1, 1, 1, 1)
        j = torch.arange(begin, stop, device=q.device).view(1, 1, 1, -1)
        visible = j < lens
        if is_causal or window is not None:
            p = torch.arange(first, end, device=q.device).view(1, 1, -1, 1) + (lens - queries)
            visible = j <= p if is_causal else visible & (j < p + (window or 0))
            if window is not None:
                visible &= j > p - window
    if mask is not None:
        mask = mask[:, :, first:end] if mask.shape[2] > 1 else mask
        mask = mask[..., begin:stop] if mask.shape[3] > 1 else mask.expand(-1, -1, -1, stop - begin)
        if visible is not None:
            is_bool = mask.dtype is torch.bool
            mask = mask & visible if is_bool else torch.where(visible, mask, -math.inf)
    else:
        mask = visible

    if fused is None:
        return _arithmetic(spec, q, k, v, mask)
    assert mask is not None
    return _call_masked(fused, q, k, v, mask, needs_lse)


def _call_masked(
    fused: FusedKernel,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor,
    needs_lse: bool,
) -> Result:
    """Kernels disagree on rows that are wholly masked, so they are never shown one."""
    if mask.dtype is torch.bool:
        blind = mask.view(torch.uint8).amax(-1, keepdim=True) == 0
        bias = torch.where(mask, 0, torch.where(blind, 0, -math.inf).to(q.dtype))
        shift = torch.where(blind, -math.inf, 0) if needs_lse else None
    else:
        top = mask.amax(-1, keepdim=True)
        blind, swamped = top == -math.inf, top.double() < SWAMPING_BIAS
        bias, shift = mask, torch.where(swamped, top, 0)
        if _may_hold_any(swamped):  # such a row attends evenly to its largest entries
            bias = torch.where(swamped, torch.where(mask == top, 0, -math.inf).to(mask), mask)
            q = q.masked_fill(swamped.transpose(1, 2), 0)
    out, lse = _call(fused, q, k, v, bias, False, needs_lse)
    if _may_hold_any(blind):
        out = out.masked_fill(blind.transpose(1, 2), 0)
    if lse is not None and shift is not None:
        lse = lse + shift[..., 0].transpose(1, 2)
    return out, lse


def _may_hold_any(flags: torch.Tensor) -> bool:
    """Only on the host can this be known without waiting."""
    return flags.device.type != "cpu" or bool(flags.any())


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

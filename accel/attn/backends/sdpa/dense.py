"""Dense attention a chunk of queries at a time, so that no score matrix or mask is ever whole."""

from collections.abc import Callable
from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

from accel.attn.backends.sdpa.placed import PlacedAttention, Placement, needs_placement
from accel.attn.backends.sdpa.tile import FusedKernel as FusedKernel
from accel.attn.backends.sdpa.tile import attend_tile, call_fused
from accel.attn.inputs import AttentionInputs
from accel.attn.mask import Visibility, restrict
from accel.attn.merge import add_sinks
from accel.attn.results import empty_result
from accel.attn.spec import AttentionSpec
from accel.utils.tensors import Result, accumulator_dtype, wants_grad

CHUNK_ELEMENTS = 2**22  # scores or mask entries held at once
MIN_CHUNK_ROWS = 16
SKIPPING_CHUNK_ROWS = 256  # narrow chunks skip more of what a window or causality hides


def attend_dense(
    spec: AttentionSpec,
    fused: FusedKernel | None,
    inputs: AttentionInputs,
    kv_lens: torch.Tensor | None = None,
    placement: Placement | None = None,
) -> Result:
    """`kv_lens`, if given, says how many of each row's keys are real; the rest must be finite.

    A `placement` comes with part of a packed or paged batch, and takes the place of `kv_lens`.
    """
    q, k, v, mask, sinks = inputs.q, inputs.k, inputs.v, inputs.mask, inputs.sinks
    queries, keys, slopes = q.shape[1], k.shape[1], inputs.alibi_slopes
    needs_lse = spec.return_lse or sinks is not None
    needs_grad = spec.requires_grad and wants_grad(q, k, v, mask, sinks, slopes)
    # Fused kernels have no softcap, and no gradient through the log-sum-exp or the bias.
    if spec.softcap or spec.scale <= 0 or (needs_grad and (needs_lse or wants_grad(mask, slopes))):
        fused = None
    is_causal = spec.is_causal and queries > 1
    window = spec.window if spec.window and spec.window < max(queries, keys) else None
    is_plain = mask is None and kv_lens is None and window is None
    if placement is None and needs_placement(spec, inputs):
        placement = Placement.of_dense(spec, queries, keys, q.device)

    if placement is not None:
        placed = PlacedAttention(spec, fused, needs_lse, inputs, placement)
        out, lse = _in_chunks(spec, placed.attend, placed.chunk_rows, q, needs_lse, needs_grad)
    elif fused and is_plain and (not is_causal or queries == keys):
        out, lse = call_fused(fused, q, k, v, None, is_causal, needs_lse)
    else:
        chunk = partial(_attend_chunk, spec, fused, needs_lse, q, k, v, mask, kv_lens)
        rows = _chunk_rows(q, keys, mask, fused is not None, is_causal, window)
        out, lse = _in_chunks(spec, chunk, rows, q, needs_lse, needs_grad)
    if sinks is not None:
        assert lse is not None
        return add_sinks(out, lse, sinks)
    return out, lse


def _in_chunks(
    spec: AttentionSpec,
    chunk: Callable[[int, int], Result],
    rows: int,
    q: torch.Tensor,
    needs_lse: bool,
    needs_grad: bool,
) -> Result:
    """`chunk` takes a first query and an end, at most `rows` apart."""
    queries = q.shape[1]
    if rows >= queries:
        return chunk(0, queries)
    if needs_grad:  # recomputed on the way back, or every chunk's scores would be kept
        chunk = partial(checkpoint, chunk, use_reentrant=False)
    # Filled in place: pieces kept between the chunks' temporaries would fragment the heap.
    out = q.new_empty(*q.shape[:-1], spec.value_head_size)
    lse = q.new_empty(q.shape[:-1], dtype=accumulator_dtype(q.dtype)) if needs_lse else None
    # So would temporaries that grow, so the last chunk, with the most keys, goes first.
    for first in reversed(range(0, queries, rows)):
        end = min(first + rows, queries)
        out[:, first:end], chunk_lse = chunk(first, end)
        if lse is not None and chunk_lse is not None:
            lse[:, first:end] = chunk_lse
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

    return attend_tile(spec, fused, needs_lse, q, k, v, mask)

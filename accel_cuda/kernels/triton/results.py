"""Device code: storing sums, as the output or as a partial result, and joining partial results."""

from typing import NamedTuple

import triton
import triton.language as tl

from accel_cuda.kernels import entries as fields
from accel_cuda.kernels.triton.softmax import HIDDEN, Sums, finite

MERGE_INTS = tl.constexpr(fields.MERGE_INTS)
SLOTS_AT_ONCE = tl.constexpr(16)


class Outputs(NamedTuple):
    out: tl.tensor
    lse: tl.tensor
    sinks: tl.tensor
    has_lse: tl.tensor
    sink_bytes: tl.tensor  # 4; or 2, for the output's type; or 0 without sinks


@triton.jit
def store_output(
    outputs: Outputs,
    sums: Sums,
    tokens: tl.tensor,
    heads: tl.tensor,
    exists: tl.tensor,
    F: tl.constexpr,
) -> None:
    sinks = tl.full(heads.shape, HIDDEN, tl.float32)
    if outputs.sink_bytes == 4:
        sinks = tl.load(outputs.sinks + heads, exists, 0).to(tl.float32)
    elif outputs.sink_bytes == 2:
        sinks = tl.load(outputs.sinks.to(outputs.out.dtype) + heads, exists, 0).to(tl.float32)
    base = finite(tl.maximum(sums.top, sinks))
    fade = tl.exp(sums.top - base)
    total = sums.total * fade + tl.exp(sinks - base)
    values = sums.weighted * (fade / tl.where(total == 0, 1.0, total))[:, None]

    rows = tokens.to(tl.int64) * F.heads + heads
    columns = tl.arange(0, F.value_width)[None, :]
    wanted = exists[:, None] & (columns < F.value_size)
    tl.store(outputs.out + rows[:, None] * F.value_size + columns, values, wanted)
    if outputs.has_lse != 0:
        tl.store(outputs.lse + rows, base + tl.log(total), exists)


@triton.jit
def store_partial(
    partials: tl.tensor,
    sums: Sums,
    slots: tl.tensor,
    heads: tl.tensor,
    exists: tl.tensor,
    F: tl.constexpr,
) -> None:
    """The top and the total stay apart: under a mask of -1e38, a log-sum-exp loses the total."""
    rows = partials + (slots.to(tl.int64) * F.heads + heads) * F.partial_size
    columns = tl.arange(0, F.value_width)[None, :]
    tl.store(rows[:, None] + columns, sums.weighted, exists[:, None] & (columns < F.value_size))
    tl.store(rows + F.value_size, sums.top, exists)
    tl.store(rows + F.value_size + 1, sums.total, exists)


@triton.jit
def merge_dense(
    out: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor,
    partials: tl.tensor,
    has_lse: tl.tensor,
    sink_bytes: tl.tensor,
    pieces: tl.tensor,
    F: tl.constexpr,
) -> None:
    """One program per token and head."""
    token = tl.program_id(0) // F.heads
    outputs = Outputs(out, lse, sinks, has_lse, sink_bytes)
    _merge(outputs, partials, token, token * pieces, pieces, F)


@triton.jit
def merge_listed(
    out: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor,
    partials: tl.tensor,
    work: tl.tensor,
    has_lse: tl.tensor,
    sink_bytes: tl.tensor,
    merges_at: tl.tensor,
    F: tl.constexpr,
) -> None:
    """One program per head and merge that the work list has room for."""
    index = tl.program_id(0) // F.heads
    if index < tl.load(work + 1):
        merge = work + merges_at + index * MERGE_INTS
        outputs = Outputs(out, lse, sinks, has_lse, sink_bytes)
        _merge(outputs, partials, tl.load(merge), tl.load(merge + 1), tl.load(merge + 2), F)


@triton.jit
def _merge(
    outputs: Outputs,
    partials: tl.tensor,
    token: tl.tensor,
    first_slot: tl.tensor,
    count: tl.tensor,
    F: tl.constexpr,
) -> None:
    head = tl.program_id(0) % F.heads
    columns = tl.arange(0, F.value_width)[None, :]
    values = tl.full((1, F.value_width), 0, tl.float32)
    top = tl.full((1,), HIDDEN, tl.float32)
    total = tl.full((1,), 0, tl.float32)
    for start in range(0, count, SLOTS_AT_ONCE):
        pieces = start + tl.arange(0, SLOTS_AT_ONCE)
        exists = pieces < count
        rows = partials + ((first_slot + pieces).to(tl.int64) * F.heads + head) * F.partial_size
        parts = tl.load(rows[:, None] + columns, exists[:, None] & (columns < F.value_size), 0)
        tops = tl.load(rows + F.value_size, exists, HIDDEN)
        totals = tl.load(rows + F.value_size + 1, exists, 0)
        new_top = tl.maximum(top, tl.max(tops))
        weights, fade = tl.exp(tops - finite(new_top)), tl.exp(top - finite(new_top))
        values = values * fade[:, None] + tl.sum(parts * weights[:, None], 0)[None, :]
        top, total = new_top, total * fade + tl.sum(totals * weights)
    row = tl.arange(0, 1)
    store_output(outputs, Sums(values, top, total), token + row, head + row, row == 0, F)

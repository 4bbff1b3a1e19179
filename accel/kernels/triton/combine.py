"""Device code: the epilogue, which stores an output or a partial, and the combine kernels."""

from typing import NamedTuple

import triton
import triton.language as tl

from accel.kernels.schedule import tiles as fields
from accel.kernels.schedule import worklist
from accel.kernels.triton.softmax import MASKED, Partial, finite

COMBINE_INTS = tl.constexpr(fields.COMBINE_INTS)
NUM_COMBINES = tl.constexpr(worklist.NUM_COMBINES)
FIRST_TOKEN = tl.constexpr(worklist.FIRST_TOKEN)
END_TOKEN = tl.constexpr(worklist.END_TOKEN)
PARTIALS_AT_ONCE = tl.constexpr(16)


class Outputs(NamedTuple):
    out: tl.tensor
    lse: tl.tensor
    sinks: tl.tensor
    has_lse: tl.tensor
    sink_bytes: tl.tensor  # 4; or 2, for the output's type; or 0 without sinks


@triton.jit
def store_output(
    outputs: Outputs,
    partial: Partial,
    tokens: tl.tensor,
    heads: tl.tensor,
    exists: tl.tensor,
    T: tl.constexpr,
) -> None:
    sinks = tl.full(heads.shape, MASKED, tl.float32)
    if outputs.sink_bytes == 4:
        sinks = tl.load(outputs.sinks + heads, exists, 0).to(tl.float32)
    elif outputs.sink_bytes == 2:
        sinks = tl.load(outputs.sinks.to(outputs.out.dtype) + heads, exists, 0).to(tl.float32)
    base = finite(tl.maximum(partial.row_max, sinks))
    rescale = tl.exp(partial.row_max - base)
    row_sum = partial.row_sum * rescale + tl.exp(sinks - base)
    values = partial.out * (rescale / tl.where(row_sum == 0, 1.0, row_sum))[:, None]

    rows = tokens.to(tl.int64) * T.heads + heads
    columns = tl.arange(0, T.value_width)[None, :]
    wanted = exists[:, None] & (columns < T.value_size)
    tl.store(outputs.out + rows[:, None] * T.value_size + columns, values, wanted)
    if outputs.has_lse != 0:
        tl.store(outputs.lse + rows, base + tl.log(row_sum), exists)


@triton.jit
def store_partial(
    partials: tl.tensor,
    partial: Partial,
    indices: tl.tensor,
    heads: tl.tensor,
    exists: tl.tensor,
    T: tl.constexpr,
) -> None:
    """The maximum and the sum stay apart: under a mask of -1e38, an lse would lose the sum."""
    rows = partials + (indices.to(tl.int64) * T.heads + heads) * T.partial_size
    columns = tl.arange(0, T.value_width)[None, :]
    tl.store(rows[:, None] + columns, partial.out, exists[:, None] & (columns < T.value_size))
    tl.store(rows + T.value_size, partial.row_max, exists)
    tl.store(rows + T.value_size + 1, partial.row_sum, exists)


@triton.jit
def combine_dense(
    out: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor,
    partials: tl.tensor,
    has_lse: tl.tensor,
    sink_bytes: tl.tensor,
    splits: tl.tensor,
    T: tl.constexpr,
) -> None:
    """One program per token and head."""
    token = tl.program_id(0) // T.heads
    outputs = Outputs(out, lse, sinks, has_lse, sink_bytes)
    _combine(outputs, partials, token, tl.program_id(0) % T.heads, token * splits, splits, T)


@triton.jit
def combine_varlen(
    out: tl.tensor,
    lse: tl.tensor,
    sinks: tl.tensor,
    partials: tl.tensor,
    work: tl.tensor,
    has_lse: tl.tensor,
    sink_bytes: tl.tensor,
    num_tokens: tl.tensor,
    combines_at: tl.tensor,
    T: tl.constexpr,
) -> None:
    """Programs take turns at the heads of each combine, and then of each row that is padding."""
    outputs = Outputs(out, lse, sinks, has_lse, sink_bytes)
    combines = tl.load(work + NUM_COMBINES)
    first = tl.minimum(tl.load(work + FIRST_TOKEN), num_tokens)
    padding = first + tl.maximum(num_tokens - tl.load(work + END_TOKEN), 0)
    for turn in range(tl.program_id(0), (combines + padding) * T.heads, tl.num_programs(0)):
        index, head = turn // T.heads, turn % T.heads
        record, is_listed = work + combines_at + index * COMBINE_INTS, combines > index
        row = index - combines
        token = tl.load(record, is_listed, tl.where(row < first, row, num_tokens - padding + row))
        first_partial, count = tl.load(record + 1, is_listed, 0), tl.load(record + 2, is_listed, 0)
        if token < num_tokens:
            _combine(outputs, partials, token, head, first_partial, count, T)


@triton.jit
def _combine(
    outputs: Outputs,
    partials: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    first_partial: tl.tensor,
    count: tl.tensor,
    T: tl.constexpr,
) -> None:
    columns = tl.arange(0, T.value_width)[None, :]
    values = tl.full((1, T.value_width), 0, tl.float32)
    row_max = tl.full((1,), MASKED, tl.float32)
    row_sum = tl.full((1,), 0, tl.float32)
    for start in range(0, count, PARTIALS_AT_ONCE):
        splits = start + tl.arange(0, PARTIALS_AT_ONCE)
        exists = splits < count
        rows = partials + ((first_partial + splits).to(tl.int64) * T.heads + head) * T.partial_size
        parts = tl.load(rows[:, None] + columns, exists[:, None] & (columns < T.value_size), 0)
        maxima = tl.load(rows + T.value_size, exists, MASKED)
        row_sums = tl.load(rows + T.value_size + 1, exists, 0)
        new_max = tl.maximum(row_max, tl.max(maxima))
        weights, rescale = tl.exp(maxima - finite(new_max)), tl.exp(row_max - finite(new_max))
        values = values * rescale[:, None] + tl.sum(parts * weights[:, None], 0)[None, :]
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(row_sums * weights)
    row = tl.arange(0, 1)
    store_output(outputs, Partial(values, row_max, row_sum), token + row, head + row, row == 0, T)

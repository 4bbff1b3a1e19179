"""Device code: one tile of query rows against a range of keys, by online softmax."""

from typing import NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
MASKED = tl.constexpr(float("-inf"))
LARGEST = tl.constexpr(3.4028234663852886e38)
COARSE_SCORE = tl.constexpr(2.0**26)  # below it, a scaled score's rounding error is at most 2


class Queries(NamedTuple):
    q: tl.tensor
    first_keys: tl.tensor  # that each row sees
    last_keys: tl.tensor
    masks: tl.tensor  # where each row's mask begins; with a key mask, where the only one does
    mask_stride: tl.tensor
    scale: tl.tensor
    softcap: tl.tensor


class Keys(NamedTuple):
    """One KV head of one sequence. Strides are of a block, a row, a head and an element."""

    k: tl.tensor
    v: tl.tensor
    k_strides: tl.tuple
    v_strides: tl.tuple
    table: tl.tensor
    num_blocks: tl.tensor


class Partial(NamedTuple):
    """Online softmax's state for each row. The result is `out / row_sum`."""

    out: tl.tensor
    row_max: tl.tensor
    row_sum: tl.tensor


@triton.jit
def attend(
    queries: Queries,
    keys: Keys,
    begin: tl.tensor,
    end: tl.tensor,
    unmasked_begin: tl.tensor,
    unmasked_end: tl.tensor,
    T: tl.constexpr,
) -> Partial:
    """Reads keys `begin` to `end`. Every row sees all from `unmasked_begin` to `unmasked_end`."""
    values = tl.full((T.rows, T.value_width), 0, tl.float32)
    row_max = tl.full((T.rows,), MASKED, tl.float32)  # before scaling, if the scale is folded
    row_sum = tl.full((T.rows,), 0, tl.float32)
    tiles = tl.cdiv(tl.maximum(end - begin, 0), T.keys)
    before, unmasked = 0, 0
    if T.has_inner_loop:
        before = tl.cdiv(tl.maximum(unmasked_begin - begin, 0), T.keys)
        first = begin + before * T.keys
        unmasked = tl.maximum(tl.minimum(unmasked_end, end) - first, 0) // T.keys
        for i in range(unmasked):
            start = first + i * T.keys
            values, row_max, row_sum = _add(
                values, row_max, row_sum, queries, keys, start, end, 0, False, T
            )

    for i in range(tiles - unmasked):
        start = begin + tl.where(i < before, i, i + unmasked) * T.keys
        index = start + tl.arange(0, T.keys)
        seen = (index[None, :] >= queries.first_keys[:, None]) & (
            index[None, :] <= tl.minimum(queries.last_keys, end - 1)[:, None]
        )
        if T.has_bool_mask:
            allowed = _load_mask(queries, index, index < end, T) != 0
            if tl.max(allowed.to(tl.int32)) != 0:
                values, row_max, row_sum = _add(
                    values, row_max, row_sum, queries, keys, start, end, seen & allowed, True, T
                )
        else:
            values, row_max, row_sum = _add(
                values, row_max, row_sum, queries, keys, start, end, seen, True, T
            )
    if T.folds_scale:
        row_max = _rounded(row_max * queries.scale)
    return Partial(values, row_max, row_sum)


@triton.jit
def _add(
    values: tl.tensor,
    row_max: tl.tensor,
    row_sum: tl.tensor,
    queries: Queries,
    keys: Keys,
    start: tl.tensor,
    end: tl.tensor,
    seen: tl.tensor,
    IS_EDGE: tl.constexpr,
    T: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds one tile of keys to the partial result."""
    index = start + tl.arange(0, T.keys)
    exists = index < end if IS_EDGE else tl.full((T.keys,), True, tl.int1)
    if T.block_size:
        blocks = tl.load(keys.table + index // T.block_size, exists, 0)
        exists &= (blocks >= 0) & (blocks < keys.num_blocks)
        blocks, within = blocks.to(tl.int64), (index % T.block_size).to(tl.int64)
        k_rows = keys.k + (blocks * keys.k_strides[0] + within * keys.k_strides[1])
        v_rows = keys.v + (blocks * keys.v_strides[0] + within * keys.v_strides[1])
    else:
        first, within = start.to(tl.int64), tl.arange(0, T.keys).to(tl.int64)
        k_rows = keys.k + first * keys.k_strides[1] + within * keys.k_strides[1]
        v_rows = keys.v + first * keys.v_strides[1] + within * keys.v_strides[1]

    k = load_rows(k_rows, exists, keys.k_strides[3], T.head_size, T.head_width, T)
    scores = tl.dot(queries.q, tl.trans(k), input_precision="ieee")
    if not T.folds_scale:
        scores *= queries.scale
    if T.has_softcap:
        scores = queries.softcap * _tanh(scores * (1 / queries.softcap))
    if T.has_bias:
        scores += _load_mask(queries, index, exists, T).to(tl.float32)
    elif not T.folds_scale:
        scores = _rounded(scores)
    if IS_EDGE:
        scores = tl.where(seen, scores, MASKED)

    new_max = tl.maximum(row_max, tl.max(scores, 1))
    base = finite(new_max)
    if T.folds_scale:
        gain = _row_gain(base, queries.scale * LOG2_E)
        base = _rounded(base * gain)
        weights = tl.exp2(scores * gain[:, None] - base[:, None])
        rescale = tl.exp2(_rounded(row_max * gain) - base)
    else:  # subtracting first, as the lowest float times LOG2_E would overflow
        weights, rescale = (
            tl.exp2((scores - base[:, None]) * LOG2_E),
            tl.exp2((row_max - base) * LOG2_E),
        )
    v = load_rows(v_rows, exists, keys.v_strides[3], T.value_size, T.value_width, T)
    values = tl.dot(weights.to(v.dtype), v, values * rescale[:, None], input_precision="ieee")
    return values, new_max, row_sum * rescale + tl.sum(weights, 1)


@triton.jit
def load_rows(
    rows: tl.tensor,
    exists: tl.tensor,
    stride: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """Zero where a row does not exist, and from `SIZE` to `WIDTH`."""
    columns = tl.arange(0, WIDTH)[None, :]
    wanted = exists[:, None]
    if SIZE < WIDTH:
        wanted &= columns < SIZE
    if T.is_strided:
        columns = columns.to(tl.int64) * stride
    return tl.load(rows[:, None] + columns, wanted, 0)


@triton.jit
def _load_mask(queries: Queries, index: tl.tensor, exists: tl.tensor, T: tl.constexpr) -> tl.tensor:
    at = index.to(tl.int64) * queries.mask_stride
    if T.has_key_mask:
        mask = tl.load(queries.masks + at, exists, 0)[None, :]
    else:
        # The hint lays threads along the keys. It is safe for any stride, since a mask is
        # promised no alignment and so each element gets a load of its own.
        at = tl.max_contiguous(at, 2)
        mask = tl.load(queries.masks[:, None] + at[None, :], exists[None, :], 0)
    return mask


@triton.jit
def finite(row_max: tl.tensor) -> tl.tensor:
    """What to subtract from scores, such that a row that has seen nothing gives no NaN."""
    return tl.where(row_max == MASKED, 0.0, row_max)


@triton.jit
def _rounded(product: tl.tensor) -> tl.tensor:
    """Stops the compiler from fusing this product into a later subtraction.

    A fused `a * b - round(a * b)` is the rounding error, whose exponential can overflow.
    """
    return tl.minimum(product, LARGEST, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _row_gain(row_max: tl.tensor, gain: tl.tensor) -> tl.tensor:
    """`gain`, or the power of two below it for a row of huge scores, whose products are then exact.

    Unequal scores of that size are so far apart that either gain gives all weight to the largest.
    """
    gain = tl.full(row_max.shape, 1, tl.float32) * gain
    power_of_two = (gain.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(row_max) * gain > COARSE_SCORE, power_of_two, gain)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """By its series near zero, where the closed traits cancels and a large cap would show it."""
    square = x * x
    near = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 1 / 16, near, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))

"""Device code: one tile of query rows against a range of keys, by a running softmax."""

from typing import NamedTuple

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
HIDDEN = tl.constexpr(float("-inf"))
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
    """One key head of one sequence. Strides are of a block, a row, a head and an element."""

    k: tl.tensor
    v: tl.tensor
    k_strides: tl.tuple
    v_strides: tl.tuple
    table: tl.tensor
    num_blocks: tl.tensor


class Sums(NamedTuple):
    """Per row: the weighted values, the top score, and the total weight relative to it."""

    weighted: tl.tensor
    top: tl.tensor
    total: tl.tensor


@triton.jit
def attend(
    queries: Queries,
    keys: Keys,
    begin: tl.tensor,
    end: tl.tensor,
    clear_begin: tl.tensor,
    clear_end: tl.tensor,
    F: tl.constexpr,
) -> Sums:
    """Reads keys `begin` to `end`. Every row sees all from `clear_begin` to `clear_end`."""
    values = tl.full((F.rows, F.value_width), 0, tl.float32)
    top = tl.full((F.rows,), HIDDEN, tl.float32)  # before scaling, if the scale is folded
    total = tl.full((F.rows,), 0, tl.float32)
    tiles = tl.cdiv(tl.maximum(end - begin, 0), F.keys)
    before, clear = 0, 0
    if F.has_inner_loop:
        before = tl.cdiv(tl.maximum(clear_begin - begin, 0), F.keys)
        first = begin + before * F.keys
        clear = tl.maximum(tl.minimum(clear_end, end) - first, 0) // F.keys
        for i in range(clear):
            start = first + i * F.keys
            values, top, total = _add(values, top, total, queries, keys, start, end, 0, False, F)

    for i in range(tiles - clear):
        start = begin + tl.where(i < before, i, i + clear) * F.keys
        index = start + tl.arange(0, F.keys)
        seen = (index[None, :] >= queries.first_keys[:, None]) & (
            index[None, :] <= tl.minimum(queries.last_keys, end - 1)[:, None]
        )
        if F.has_bool_mask:
            allowed = _load_mask(queries, index, index < end, F) != 0
            if tl.max(allowed.to(tl.int32)) != 0:
                values, top, total = _add(
                    values, top, total, queries, keys, start, end, seen & allowed, True, F
                )
        else:
            values, top, total = _add(values, top, total, queries, keys, start, end, seen, True, F)
    if F.folds_scale:
        top = _rounded(top * queries.scale)
    return Sums(values, top, total)


@triton.jit
def _add(
    values: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    queries: Queries,
    keys: Keys,
    start: tl.tensor,
    end: tl.tensor,
    seen: tl.tensor,
    IS_EDGE: tl.constexpr,
    F: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds one tile of keys to the sums."""
    index = start + tl.arange(0, F.keys)
    exists = index < end if IS_EDGE else tl.full((F.keys,), True, tl.int1)
    if F.block_size:
        blocks = tl.load(keys.table + index // F.block_size, exists, 0)
        exists &= (blocks >= 0) & (blocks < keys.num_blocks)
        blocks, within = blocks.to(tl.int64), (index % F.block_size).to(tl.int64)
        k_rows = keys.k + (blocks * keys.k_strides[0] + within * keys.k_strides[1])
        v_rows = keys.v + (blocks * keys.v_strides[0] + within * keys.v_strides[1])
    else:
        first, within = start.to(tl.int64), tl.arange(0, F.keys).to(tl.int64)
        k_rows = keys.k + first * keys.k_strides[1] + within * keys.k_strides[1]
        v_rows = keys.v + first * keys.v_strides[1] + within * keys.v_strides[1]

    k = load_rows(k_rows, exists, keys.k_strides[3], F.head_size, F.head_width, F)
    scores = tl.dot(queries.q, tl.trans(k), input_precision="ieee")
    if not F.folds_scale:
        scores *= queries.scale
    if F.has_softcap:
        scores = queries.softcap * _tanh(scores * (1 / queries.softcap))
    if F.has_bias:
        scores += _load_mask(queries, index, exists, F).to(tl.float32)
    elif not F.folds_scale:
        scores = _rounded(scores)
    if IS_EDGE:
        scores = tl.where(seen, scores, HIDDEN)

    new_top = tl.maximum(top, tl.max(scores, 1))
    base = finite(new_top)
    if F.folds_scale:
        gain = _row_gain(base, queries.scale * LOG2_E)
        base = _rounded(base * gain)
        weights = tl.exp2(scores * gain[:, None] - base[:, None])
        fade = tl.exp2(_rounded(top * gain) - base)
    else:  # subtracting first, as the lowest float times LOG2_E would overflow
        weights, fade = tl.exp2((scores - base[:, None]) * LOG2_E), tl.exp2((top - base) * LOG2_E)
    v = load_rows(v_rows, exists, keys.v_strides[3], F.value_size, F.value_width, F)
    values = tl.dot(weights.to(v.dtype), v, values * fade[:, None], input_precision="ieee")
    return values, new_top, total * fade + tl.sum(weights, 1)


@triton.jit
def load_rows(
    rows: tl.tensor,
    exists: tl.tensor,
    stride: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    F: tl.constexpr,
) -> tl.tensor:
    """Zero where a row does not exist, and from `SIZE` to `WIDTH`."""
    columns = tl.arange(0, WIDTH)[None, :]
    wanted = exists[:, None]
    if SIZE < WIDTH:
        wanted &= columns < SIZE
    if F.is_strided:
        columns = columns.to(tl.int64) * stride
    return tl.load(rows[:, None] + columns, wanted, 0)


@triton.jit
def _load_mask(queries: Queries, index: tl.tensor, exists: tl.tensor, F: tl.constexpr) -> tl.tensor:
    at = index.to(tl.int64) * queries.mask_stride
    if F.has_key_mask:
        mask = tl.load(queries.masks + at, exists, 0)[None, :]
    else:
        # The hint lays threads along the keys. It is safe for any stride, since a mask is
        # promised no alignment and so each element gets a load of its own.
        at = tl.max_contiguous(at, 2)
        mask = tl.load(queries.masks[:, None] + at[None, :], exists[None, :], 0)
    return mask


@triton.jit
def finite(top: tl.tensor) -> tl.tensor:
    """What to subtract from scores, such that a row that has seen nothing gives no NaN."""
    return tl.where(top == HIDDEN, 0.0, top)


@triton.jit
def _rounded(product: tl.tensor) -> tl.tensor:
    """Stops the compiler from fusing this product into a later subtraction.

    A fused `a * b - round(a * b)` is the rounding error, whose exponential can overflow.
    """
    return tl.minimum(product, LARGEST, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _row_gain(top: tl.tensor, gain: tl.tensor) -> tl.tensor:
    """`gain`, or the power of two below it for a row of huge scores, whose products are then exact.

    Unequal scores of that size are so far apart that either gain gives all weight to the largest.
    """
    power_of_two = (gain.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(top) * gain > COARSE_SCORE, power_of_two, gain)


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """By its series near zero, where the closed form cancels and a large cap would show it."""
    square = x * x
    near = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 1 / 16, near, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))

"""Device code: one step of the online softmax, for a tile of query rows and a tile of keys."""

from typing import NamedTuple

import triton
import triton.language as tl

from accel.kernels.triton.keys import Keys, KvTile, load_keys, load_values
from accel.kernels.triton.scores import LOG2_E, Mask, Queries, rounded, score_mod

MASKED = tl.constexpr(float("-inf"))
COARSE_SCORE = tl.constexpr(2.0**26)  # below it, a scaled score's rounding error is at most 2


class Partial(NamedTuple):
    """Online softmax's state for each row. The result is `out / row_sum`."""

    out: tl.tensor
    row_max: tl.tensor  # in the loop it is before scaling, if the scale is folded
    row_sum: tl.tensor


@triton.jit
def no_keys(T: tl.constexpr) -> Partial:
    out = tl.full((T.rows, T.value_width), 0, tl.float32)
    return Partial(out, tl.full((T.rows,), MASKED, tl.float32), tl.full((T.rows,), 0, tl.float32))


@triton.jit
def add_tile(
    partial: Partial,
    queries: Queries,
    mask: Mask,
    keys: Keys,
    tile: KvTile,
    seen: tl.tensor,
    IS_EDGE: tl.constexpr,
    T: tl.constexpr,
) -> Partial:
    """Only at an edge does `seen` count."""
    scores, k = score_tile(queries, mask, keys, tile, IS_EDGE, T)
    if IS_EDGE:
        scores = tl.where(seen, scores, MASKED)
    weights, rescale, row_max, row_sum = weigh(scores, partial.row_max, partial.row_sum, queries, T)
    v = load_values(keys, tile, k, IS_EDGE, T)
    out = tl.dot(weights.to(v.dtype), v, partial.out * rescale[:, None], input_precision="ieee")
    return Partial(out, row_max, row_sum)


@triton.jit
def score_tile(
    queries: Queries, mask: Mask, keys: Keys, tile: KvTile, IS_EDGE: tl.constexpr, T: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scores, and the keys, which a latent value is."""
    k, k_rest = load_keys(keys, tile, queries.q.dtype, IS_EDGE, T)
    scores = tl.dot(queries.q, tl.trans(k), input_precision="ieee")
    if T.rest_width:
        scores = tl.dot(queries.q_rest, tl.trans(k_rest), scores, input_precision="ieee")
    if not T.folds_scale:
        scores = score_mod(scores, queries, mask, tile, T)
    return scores, k


@triton.jit
def weigh(
    scores: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor, queries: Queries, T: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The weights, the factor for earlier ones, and each row's new maximum and sum."""
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    base = finite(new_max)
    if T.folds_scale:
        gain = _row_gain(base, queries.scale * LOG2_E)
        base = rounded(base * gain)
        weights = tl.exp2(scores * gain[:, None] - base[:, None])
        rescale = tl.exp2(rounded(row_max * gain) - base)
    else:  # subtracting first, as the lowest float times LOG2_E would overflow
        weights = tl.exp2((scores - base[:, None]) * LOG2_E)
        rescale = tl.exp2((row_max - base) * LOG2_E)
    return weights, rescale, new_max, row_sum * rescale + tl.sum(weights, 1)


@triton.jit
def finish(partial: Partial, queries: Queries, value_scale: tl.tensor, T: tl.constexpr) -> Partial:
    out, row_max, row_sum = partial
    if T.folds_scale:
        row_max = rounded(row_max * queries.scale)
    if T.is_quantized:
        out *= value_scale
    return Partial(out, row_max, row_sum)


@triton.jit
def finite(row_max: tl.tensor) -> tl.tensor:
    """What to subtract from scores, such that a row that has seen nothing gives no NaN."""
    return tl.where(row_max == MASKED, 0.0, row_max)


@triton.jit
def _row_gain(row_max: tl.tensor, gain: tl.tensor) -> tl.tensor:
    """`gain`, or the power of two below it for a row of huge scores, whose products are then exact.

    Unequal scores of that size are so far apart that either gain gives all weight to the largest.
    """
    gain = tl.full(row_max.shape, 1, tl.float32) * gain
    power_of_two = (gain.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(row_max) * gain > COARSE_SCORE, power_of_two, gain)

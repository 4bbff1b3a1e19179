"""Device code: a tile of queries, which scores of it are hidden, and the score hook."""

from typing import NamedTuple

import triton
import triton.language as tl

from accel.kernels.triton.keys import KvTile

LOG2_E = tl.constexpr(1.4426950408889634)
LARGEST = tl.constexpr(3.4028234663852886e38)


class Queries(NamedTuple):
    q: tl.tensor
    q_rest: tl.tensor  # the columns from `T.head_width` on
    positions: tl.tensor
    first_keys: tl.tensor  # that each row sees
    key_ends: tl.tensor
    slopes: tl.tensor
    scale: tl.tensor
    softcap: tl.tensor


class Mask(NamedTuple):
    rows: tl.tensor  # where each row's mask begins; with a key mask, where the only one does
    stride: tl.tensor
    first_keys: tl.tensor  # of a tree: the key of each row's first column, and the columns' count
    width: tl.tensor


@triton.jit
def allowed(mask: Mask, index: tl.tensor, exists: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """What a boolean mask or a tree shows."""
    if T.has_tree:
        columns = index[None, :] - mask.first_keys[:, None]
        is_own = (columns >= 0) & (columns < mask.width)
        shown = tl.load(mask.rows[:, None] + columns.to(tl.int64) * mask.stride, is_own, 1)
    else:
        shown = _load_mask(mask, index, exists, T)
    return shown != 0


@triton.jit
def score_mod(
    scores: tl.tensor, queries: Queries, mask: Mask, tile: KvTile, T: tl.constexpr
) -> tl.tensor:
    """From products to scores. It is left out if `T.folds_scale`."""
    scores *= queries.scale
    if T.has_softcap:
        scores = queries.softcap * _tanh(scores * (1 / queries.softcap))
    if T.has_alibi:  # in two small parts, which float32 holds exactly
        ahead = (queries.positions - tile.start).to(tl.float32)
        distances = tl.abs(ahead[:, None] - tile.offsets.to(tl.float32)[None, :])
        scores -= queries.slopes[:, None] * distances
    if T.has_bias:
        scores += _load_mask(mask, tile.start + tile.offsets, tile.exists, T).to(tl.float32)
    elif not T.has_alibi:
        scores = rounded(scores)
    return scores


@triton.jit
def rounded(product: tl.tensor) -> tl.tensor:
    """Stops the compiler from fusing this product into a later subtraction.

    A fused `a * b - round(a * b)` is the rounding error, whose exponential can overflow.
    """
    return tl.minimum(product, LARGEST, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _load_mask(mask: Mask, index: tl.tensor, exists: tl.tensor, T: tl.constexpr) -> tl.tensor:
    at = index.to(tl.int64) * mask.stride
    if T.has_key_mask:
        values = tl.load(mask.rows + at, exists, 0)[None, :]
    else:
        # The hint lays threads along the keys. It is safe for any stride, since a mask is
        # promised no alignment and so each element gets a load of its own.
        at = tl.max_contiguous(at, 2)
        values = tl.load(mask.rows[:, None] + at[None, :], exists[None, :], 0)
    return values


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """By its series near zero, where the closed form cancels and a large cap would show it."""
    square = x * x
    near = x + x * square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
    return tl.where(square < 1 / 16, near, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))

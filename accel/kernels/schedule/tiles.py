"""The work tiles that our kernels take.

A work tile is a tile of query tokens and a range of keys. A kernel runs it once for each KV head,
with the tokens times that head's query heads as the rows of one matrix product. It intersects the
range with what each query sees, which may leave nothing.

A work tile whose `SPLIT` is -1 writes the output. Any other writes, for its token `t`, the partial
`combines[COMBINE + t].first_partial + SPLIT`, and a later kernel combines each token's partials.
"""

from typing import NamedTuple

import numpy as np

from accel.attn.spec import AttentionSpec
from accel.utils.index import Ints

(
    FIRST_TOKEN,  # a row of q; or -1, and token `t` is `combines[COMBINE + t].token`
    TOKENS,
    POSITION,  # of the first token among its sequence's keys
    KEY_BEGIN,
    KEY_END,
    KV_OFFSET,  # where the sequence starts: in the block table if paged, else in the rows of k
    COMBINE,
    SPLIT,
    SEQUENCE,  # for the host alone; a shared prefix has that of its first member
) = range(9)
TILE_INTS = 8
COMBINE_INTS = 4  # token, first_partial, num_partials, unused
NO_TILES, NO_COMBINES = np.zeros((9, 0), np.int64), np.zeros((0, COMBINE_INTS), np.int64)
L2_BYTES = 16 << 20  # of keys and values that running CTAs can expect to find cached


class Geometry(NamedTuple):
    """What a kernel and its chip look like to the scheduler.

    Costs are in KV tiles: the time that one CTA takes for `tile_keys` keys.
    """

    tile_tokens: int
    tile_keys: int  # a multiple of 16
    ctas: int  # that run at once
    partial_cost: float = 0  # what one token's partial adds to the whole launch
    staggered_tiles: int = 0  # the most KV tiles of a staggered job; 0 if the kernel has none
    decode_cost: float = 0  # of a KV tile to an SM of the decode kernel; 0 if none runs beside


class Schedule(NamedTuple):
    tiles: Ints  # [9, work tiles], in the order in which to start them
    combines: Ints  # [combines, COMBINE_INTS]
    num_partials: int
    swizzle_heads: int  # run all work tiles for this many KV heads before the next heads
    staggered_jobs: int = 0  # the first so many are each run in two parts, at the start and the end
    tile_ctas: int = 0  # that take the work tiles, if the decode kernel runs beside them
    sequences: Ints | None = None  # this and the rest are for stream-K
    range_tiles: int = 0
    cta_groups: int = 0

    def with_tiles(self, tiles: Ints) -> "Schedule":
        return Schedule(tiles, *self[1:])


def l2_keys(spec: AttentionSpec) -> int:
    """How many keys and values of one head stay in the L2 cache."""
    return L2_BYTES // ((spec.head_size + spec.value_head_size) * spec.dtype.itemsize)


def staggered_tiles(spec: AttentionSpec, tile_keys: int) -> int:
    """Staggered jobs do not read their keys in step, so they share only what L2 holds whole."""
    keys = l2_keys(spec) * (2 if spec.kv_dtype else 1)
    return keys // tile_keys


def swizzle_heads(spec: AttentionSpec, heads: int, keys: int) -> int:
    """The largest divisor of `heads` whose keys and values stay in the L2 cache together."""
    most = min(heads, max(1, l2_keys(spec) // max(keys, 1)))
    return next(count for count in range(most, 0, -1) if heads % count == 0)

"""Stream-K: dividing a step of few queries evenly, at almost no cost to the scheduler.

The sequences' KV tiles lie end to end. A group of CTAs, one for each KV head, takes a range of
`range_tiles` of them, wherever that splits a sequence. So only each sequence's start is listed.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from accel.attn.mask import UNBOUNDED
from accel.attn.metadata import AttentionMetadata
from accel.kernels.schedule.tiles import NO_COMBINES, NO_TILES, Schedule
from accel.utils.index import Ints, cdiv, largest

# A row for each sequence, and a last one that holds the totals of the first two.
FIRST_KV_TILE, FIRST_TOKEN, KV_LEN, KV_OFFSET = range(4)
SEQUENCE_INTS = 4
MAX_KV_TILES = 1 << 30
TOLERATED_SURPLUS = 0.04
COMBINES_PER_KV_TILE = 8  # one CTA combines this many groups' partials in the time of a KV tile


class CtaGroups(NamedTuple):
    tile_keys: int
    most: int  # that run at once
    box_keys: int = 32  # a first KV tile begins at the box of the first key seen


def schedule(
    metadata: AttentionMetadata,
    groups: CtaGroups,
    kv_offsets: Ints,
    taken: NDArray[np.bool_] | None = None,
) -> Schedule:
    """Of all sequences, or of those that `taken` marks."""
    queries, keys, longest = metadata.query_lens, metadata.kv_lens, metadata.max_kv_len
    rows = np.zeros((len(keys) + 1, SEQUENCE_INTS), np.int64)
    rows[:, FIRST_TOKEN], rows[:-1, KV_LEN] = metadata.cu_seqlens_q, keys
    rows[:-1, KV_OFFSET] = kv_offsets
    window = metadata.spec.window
    if metadata.spec.chunk or (window and metadata.spans):
        keys = _keys_read(metadata, groups.box_keys)
        longest = largest(keys) if len(keys) else 0
    elif window:
        longest = min(longest, window + metadata.max_query_len + groups.box_keys - 2)
        keys = np.minimum(keys, longest)
    kv_tiles = cdiv(keys, groups.tile_keys)
    if np.count_nonzero(kv_tiles) + np.count_nonzero(queries) < 2 * len(kv_tiles):
        kv_tiles = np.maximum(kv_tiles, 1) * (queries > 0)  # queries with no keys need an output
    if taken is not None:
        kv_tiles *= taken
        longest = largest(keys * taken)
    np.add.accumulate(kv_tiles, out=rows[1:, FIRST_KV_TILE])

    total, most_tiles = rows.item(-1, FIRST_KV_TILE), cdiv(longest, groups.tile_keys) or 1
    size = max(cdiv(total, groups.most), math.isqrt(most_tiles // COMBINES_PER_KV_TILE), 1)
    if (surplus := -size % most_tiles) <= size * TOLERATED_SURPLUS:
        size += surplus  # then sequences of equal length are not split
    heads = metadata.spec.num_kv_heads
    return Schedule(NO_TILES, NO_COMBINES, 0, heads, 0, 0, rows, size, cdiv(total, size))


def _keys_read(metadata: AttentionMetadata, box_keys: int) -> Ints:
    """For each sequence; or a bound on them, if only the device knows where its queries stand."""
    if metadata.device_kv_lens is None:
        return metadata.kv_lens - metadata.first_keys // box_keys * box_keys
    visibility, spans = metadata.visibility, metadata.spans
    reach: Ints | int = min(visibility.window_left + 1, visibility.chunk or UNBOUNDED)
    if spans is not None:
        longest = [max([end - start for start, end in own], default=0) for own in spans.by_sequence]
        reach = np.maximum(reach, longest)
        if visibility.window_in_spans:
            reach = np.minimum(reach, visibility.window_left + 1)
    return np.minimum(metadata.kv_lens, reach + metadata.query_lens + (box_keys - 2))

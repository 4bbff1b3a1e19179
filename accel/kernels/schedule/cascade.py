"""Cascade attention: sequences whose block tables begin alike read those blocks once."""

from collections import defaultdict
from functools import lru_cache
from itertools import compress
from typing import NamedTuple

import numpy as np

from accel.attn.batch import MAX_TOKENS
from accel.attn.metadata import AttentionMetadata
from accel.attn.spec import AttentionSpec, Layout
from accel.kernels.schedule.split_kv import COMBINE_COST, count_splits, split_tiles
from accel.kernels.schedule.tiles import KEY_END, Geometry
from accel.utils.index import Ints

MIN_SHARED_KEYS = 256


class Prefix(NamedTuple):
    members: int
    first_token: int  # -1 if the members' tokens are not adjacent
    tokens: int
    keys: int
    first_member: int


class Cascade(NamedTuple):
    """Its work tiles take the first combines for the members' tokens, and their first partials."""

    prefixes: tuple[Prefix, ...]
    members: Ints  # sequences, group by group
    keys: Ints  # for each member: whole blocks, all of which its every query sees
    splits: Ints  # for each member: how many partials its prefix gives it
    tiles: Ints  # their `KV_OFFSET` is not filled in
    kv_tiles: Ints  # for each work tile


def may_share(spec: AttentionSpec, sequences: int, max_kv_len: int) -> bool:
    """A prefix's work tiles know no positions, and show each of its keys to every query."""
    if spec.layout is not Layout.PAGED or sequences < 2 or max_kv_len < MIN_SHARED_KEYS:
        return False
    return not (
        spec.window or spec.chunk or spec.has_spans or spec.has_alibi or spec.has_key_indices
    )


def find_cascade(metadata: AttentionMetadata, geometry: Geometry) -> Cascade | None:
    """`None` unless it pays. A member has few queries, and is in one group."""
    if metadata.has_device_values or not may_share(
        metadata.spec, len(metadata.kv_lens), metadata.max_kv_len
    ):
        return None
    if not (groups := _groups(metadata, geometry.tile_tokens // 2)):
        return None
    saved = sum([(len(members) - 1) * keys for members, keys in groups]) // geometry.tile_keys
    if saved * metadata.spec.num_kv_heads <= COMBINE_COST * geometry.ctas:
        return None
    starts, counts, prefixes = metadata.cu_seqlens_q.tolist(), metadata.query_lens.tolist(), []
    for members, keys in groups:
        first, tokens = starts[members[0]], sum(map(counts.__getitem__, members))
        first = first if starts[members[-1] + 1] - first == tokens else -1
        prefixes.append(Prefix(len(members), first, tokens, keys, members[0]))
    everyone = np.array([member for members, _ in groups for member in members])
    found = tuple(prefixes)
    return Cascade(found, everyone, *_split_prefixes(found, geometry, metadata.spec.num_kv_heads))


@lru_cache(4)  # they outlast many kv_tiles
def _split_prefixes(
    prefixes: tuple[Prefix, ...], geometry: Geometry, heads: int
) -> tuple[Ints, Ints, Ints, Ints]:
    """Prefixes are split to fill the chip once, since their many partials are costly."""
    tile_tokens, tile_keys, ctas = geometry.tile_tokens, geometry.tile_keys, geometry.ctas
    tiles: list[tuple[int, ...]] = []
    first_tiles, combine = [], 0
    for members, first, tokens, keys, first_member in prefixes:
        first_tiles += [len(tiles)] * members
        for at in range(0, tokens, tile_tokens):
            token, count = -1 if first < 0 else first + at, min(tile_tokens, tokens - at)
            # At this position, no member's tree begins inside the prefix.
            tiles.append((token, count, MAX_TOKENS, 0, keys, 0, combine + at, 0, first_member))
        combine += tokens
    columns = np.array(tiles).T
    kv_tiles = (columns[KEY_END] + (tile_keys - 1)) // tile_keys
    if (splits := count_splits(kv_tiles, heads, ctas)) is None:
        splits = np.ones_like(kv_tiles)
    own = np.array(first_tiles)
    return columns[KEY_END][own], splits[own], *split_tiles(columns, kv_tiles, splits, tile_keys)


def _groups(metadata: AttentionMetadata, max_query_len: int) -> list[tuple[list[int], int]]:
    """Each group's sequences, and how many keys they share."""
    size, ids, starts = metadata.block_size, metadata.tables.ids, metadata.tables.starts
    assert isinstance(ids, np.ndarray)
    probe = (MIN_SHARED_KEYS - 1) // size
    probed = ids[probe:].take(starts, mode="clip").tolist()
    if _all_differ(probed):
        return []
    is_real = (metadata.kv_lens > probe * size).tolist()  # and not the padding of a short table
    if _all_differ(list(compress(probed, is_real))):
        return []

    queries, firsts = metadata.query_lens.tolist(), starts.tolist()
    seen_by_all = metadata.kv_lens
    if metadata.spec.is_causal or metadata.spec.has_mask:
        seen_by_all = seen_by_all - metadata.query_lens
    blocks = (seen_by_all // size).tolist()
    alike = defaultdict(list)
    for sequence, block in enumerate(probed):
        if blocks[sequence] > probe and 0 < queries[sequence] <= max_query_len:
            alike[block].append(sequence)
    groups = []
    for members in alike.values():
        if len(members) > 1:
            most = min(map(blocks.__getitem__, members))
            common = _common(ids, [firsts[member] for member in members], most)
            if common > probe:
                groups.append((members, common * size))
    return groups


def _all_differ(blocks: list[int]) -> bool:
    return len(set(blocks)) == len(blocks)


def _common(ids: Ints, starts: list[int], most: int) -> int:
    """How many ids are the same from each of `starts` on. Bytes compare faster than arrays."""
    first, *others = starts
    common = ids[first : first + most]
    pattern = common.tobytes()
    for start in others:
        other = ids[start : start + len(common)]
        if other.tobytes() != pattern:
            common = common[: (common != other).argmax()]
            pattern = common.tobytes()
    return len(common)

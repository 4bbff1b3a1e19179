"""Finding the sequences whose block tables begin alike, so that those blocks are read once."""

from collections import defaultdict
from functools import lru_cache
from itertools import compress
from typing import NamedTuple

import numpy as np
from accel.attn.step import Step

from accel.attn.spec import AttentionSpec, Layout
from accel.attn.tables import Ints
from accel_cuda.kernels.entries import KEY_END, MERGE_STEPS, Geometry, count_pieces, cut

MIN_SHARED_KEYS = 256


class Prefix(NamedTuple):
    members: int
    first_token: int  # -1 if the members' tokens are not adjacent
    tokens: int
    keys: int
    first_member: int


class Sharing(NamedTuple):
    """The entries expect the members' tokens as the first merges, and fill their first slots."""

    prefixes: tuple[Prefix, ...]
    members: Ints  # sequences, group by group
    keys: Ints  # for each member: whole blocks, all of which its every query sees
    pieces: Ints  # for each member: the slots that they take
    entries: Ints  # but for their `KEY_SOURCE`
    steps: Ints  # for each entry


def may_share(spec: AttentionSpec, sequences: int, max_kv_len: int) -> bool:
    is_plain = spec.layout is Layout.PAGED and spec.window is None
    return is_plain and sequences > 1 and max_kv_len >= MIN_SHARED_KEYS


def find_sharing(step: Step, geometry: Geometry) -> Sharing | None:
    """`None` unless it pays. A member has few queries, and is in one group."""
    if step.has_device_values or not may_share(step.spec, len(step.kv_lens), step.max_kv_len):
        return None
    if not (groups := _groups(step, geometry.tile_tokens // 2)):
        return None
    saved = sum([(len(members) - 1) * keys for members, keys in groups]) // geometry.tile_keys
    if saved * step.spec.num_kv_heads <= MERGE_STEPS * geometry.workers:
        return None
    starts, counts, prefixes = step.query_starts.tolist(), step.query_lens.tolist(), []
    for members, keys in groups:
        first, tokens = starts[members[0]], sum(map(counts.__getitem__, members))
        first = first if starts[members[-1] + 1] - first == tokens else -1
        prefixes.append(Prefix(len(members), first, tokens, keys, members[0]))
    everyone = np.array([member for members, _ in groups for member in members])
    found = tuple(prefixes)
    return Sharing(found, everyone, *_cut_prefixes(found, geometry, step.spec.num_kv_heads))


@lru_cache(4)  # they outlast many steps
def _cut_prefixes(
    prefixes: tuple[Prefix, ...], geometry: Geometry, heads: int
) -> tuple[Ints, Ints, Ints, Ints]:
    """They fill the chip by themselves, as a prefix's many rows are costly to merge."""
    tile_tokens, tile_keys, workers, _ = geometry
    tiles: list[tuple[int, ...]] = []
    first_tiles, merge = [], 0
    for members, first, tokens, keys, first_member in prefixes:
        first_tiles += [len(tiles)] * members
        for at in range(0, tokens, tile_tokens):
            token, count = -1 if first < 0 else first + at, min(tile_tokens, tokens - at)
            tiles.append((token, count, keys, 0, keys, 0, merge + at, 0, first_member))
        merge += tokens
    columns = np.array(tiles).T
    steps = (columns[KEY_END] + (tile_keys - 1)) // tile_keys
    if (pieces := count_pieces(steps, heads, workers)) is None:
        pieces = np.ones_like(steps)
    own = np.array(first_tiles)
    return columns[KEY_END][own], pieces[own], *cut(columns, steps, pieces, tile_keys)


def _groups(step: Step, max_query_len: int) -> list[tuple[list[int], int]]:
    """Members, and the keys that they share."""
    size, ids, starts = step.block_size, step.tables.ids, step.tables.starts
    assert isinstance(ids, np.ndarray)
    probe = (MIN_SHARED_KEYS - 1) // size
    probed = ids[probe:].take(starts, mode="clip").tolist()
    if _all_differ(probed):
        return []
    is_real = (step.kv_lens > probe * size).tolist()  # and not the padding of a short table
    if _all_differ(list(compress(probed, is_real))):
        return []

    queries, firsts = step.query_lens.tolist(), starts.tolist()
    seen_by_all = step.kv_lens - step.query_lens if step.spec.is_causal else step.kv_lens
    blocks = (seen_by_all // size).tolist()
    alike = defaultdict(list)
    for sequence, block in enumerate(probed):
        if blocks[sequence] > probe and 0 < queries[sequence] <= max_query_len:
            alike[block].append(sequence)
    raw, groups = ids.tobytes(), []
    for members in alike.values():
        if len(members) > 1:
            most = min(map(blocks.__getitem__, members))
            common = _common(ids, raw, [firsts[member] for member in members], most)
            if common > probe:
                groups.append((members, common * size))
    return groups


def _all_differ(blocks: list[int]) -> bool:
    return len(set(blocks)) == len(blocks)


def _common(ids: Ints, raw: bytes, starts: list[int], most: int) -> int:
    """How many ids are the same from each of `starts` on. Bytes compare faster than arrays."""
    first, *others = starts
    common, width = ids[first : first + most], ids.itemsize
    pattern = common.tobytes()
    for start in others:
        if not raw.startswith(pattern, start * width):
            common = common[: (common != ids[start : start + len(common)]).argmax()]
            pattern = common.tobytes()
    return len(common)

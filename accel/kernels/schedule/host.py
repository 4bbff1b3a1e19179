"""Dividing a packed or paged step into work tiles that fill the chip evenly."""

from collections.abc import Hashable

import numpy as np

from accel.attn.batch import MAX_REMEMBERED, MAX_TOKENS, Capacity
from accel.attn.metadata import AttentionMetadata
from accel.kernels.schedule.cascade import Cascade
from accel.kernels.schedule.split_kv import (
    SPLITS_PER_CTA,
    cheaper_splits,
    count_splits,
    should_stagger,
    split_tiles,
)
from accel.kernels.schedule.tiles import (
    COMBINE,
    COMBINE_INTS,
    FIRST_TOKEN,
    KEY_BEGIN,
    KEY_END,
    KV_OFFSET,
    NO_COMBINES,
    POSITION,
    SEQUENCE,
    SPLIT,
    TOKENS,
    Geometry,
    Schedule,
    swizzle_heads,
)
from accel.utils.index import Ints, largest, ragged_arange

PREFILL_ENDS_AT = 0.75  # of a mixed step, so that its long work tiles are not the last
REMEMBERED_DECODES = 16
_decodes: dict[Hashable, Schedule] = {}


def schedule(
    metadata: AttentionMetadata, geometry: Geometry, kv_offsets: Ints, cascade: Cascade | None
) -> Schedule:
    """Every row of q, padding too, is written exactly once per head.

    This runs at every step of a server, and its cost is the number of calls into numpy. So a
    decode step takes the splits of an earlier one, until a sequence grows into another KV tile.
    """
    heads, tile_tokens, tile_keys = (
        metadata.spec.num_kv_heads,
        geometry.tile_tokens,
        geometry.tile_keys,
    )
    queries, keys = metadata.query_lens, metadata.kv_lens
    is_decode = 0 < metadata.max_query_len <= tile_tokens and len(queries) <= MAX_REMEMBERED
    if not is_decode or metadata.spec.window or metadata.spec.chunk:
        return _new_schedule(metadata, geometry, kv_offsets, cascade)
    own_keys, shared = keys, None
    if cascade:
        if metadata.spec.has_mask:  # its prefixes' positions must stay as they are
            return _new_schedule(metadata, geometry, kv_offsets, cascade)
        own_keys, shared = keys.copy(), (cascade.prefixes, cascade.members.tobytes())
        own_keys[cascade.members] -= cascade.keys
    negated_kv_tiles = own_keys // -tile_keys
    key = (
        geometry,
        heads,
        metadata.num_tokens,
        queries.tobytes(),
        negated_kv_tiles.tobytes(),
        shared,
    )
    if (earlier := _decodes.get(key)) is None:
        earlier = _new_schedule(metadata, geometry, kv_offsets, cascade)
        if len(_decodes) >= REMEMBERED_DECODES:
            _decodes.clear()
        open_ended = earlier.tiles.copy()
        ends = open_ended[KEY_END]
        ends[ends == keys.take(open_ended[SEQUENCE], mode="clip")] = MAX_TOKENS
        _decodes[key] = earlier.with_tiles(open_ended)
        return earlier
    tiles = earlier.tiles.copy()
    owners, ends = tiles[SEQUENCE], tiles[KEY_END]  # padding is clipped, and has no keys
    np.minimum(ends, keys.take(owners, mode="clip"), out=ends)
    (keys - queries).take(owners, out=tiles[POSITION], mode="clip")
    kv_offsets.take(owners, out=tiles[KV_OFFSET], mode="clip")
    return earlier.with_tiles(tiles)


def _new_schedule(
    metadata: AttentionMetadata, geometry: Geometry, kv_offsets: Ints, cascade: Cascade | None
) -> Schedule:
    tiles = work_tiles(metadata, geometry.tile_tokens, kv_offsets)
    return balance(metadata, geometry, tiles, kv_offsets, cascade)


def balance(
    metadata: AttentionMetadata,
    geometry: Geometry,
    tiles: Ints,
    kv_offsets: Ints,
    cascade: Cascade | None = None,
) -> Schedule:
    """Splits, staggers and orders these work tiles."""
    spec, heads = metadata.spec, metadata.spec.num_kv_heads
    tile_tokens, tile_keys, ctas = geometry.tile_tokens, geometry.tile_keys, geometry.ctas
    if not tiles.shape[1]:
        return Schedule(tiles, NO_COMBINES, 0, heads)
    if cascade:
        tiles = _members_first(tiles, cascade)

    kv_tiles = (tiles[KEY_END] - tiles[KEY_BEGIN] + (tile_keys - 1)) // tile_keys
    is_prefill, count = metadata.max_query_len > tile_tokens, len(kv_tiles)
    is_staggered = (
        is_prefill
        and geometry.staggered_tiles > 0
        and not cascade
        and should_stagger(count * heads, int(kv_tiles.sum()) / count, largest(kv_tiles), geometry)
    )
    splits = None if is_staggered else count_splits(kv_tiles, heads, ctas)
    combines, partials = NO_COMBINES, 0
    if splits is not None and geometry.partial_cost and metadata.max_query_len > 1:
        splits = cheaper_splits(splits, kv_tiles, tiles[TOKENS], heads, geometry)
    if splits is not None:
        combines, partials = _assign_partials(tiles, splits, cascade, metadata.max_query_len)
        tiles, kv_tiles = split_tiles(tiles, kv_tiles, splits, tile_keys)
    elif cascade:
        combines, partials = _assign_partials(
            tiles, np.ones_like(kv_tiles), cascade, metadata.max_query_len
        )
    if cascade:
        tiles = np.concatenate([tiles, cascade.tiles], 1)
        kv_tiles = np.concatenate([kv_tiles, cascade.kv_tiles])
        kv_offsets.take(tiles[SEQUENCE], out=tiles[KV_OFFSET], mode="clip")
    if metadata.device_kv_lens is not None and (spec.window or spec.chunk):
        # The true window or chunk may begin sooner than the one that the upper bounds gave.
        tiles[KEY_BEGIN, tiles[SPLIT] <= 0] = 0

    swizzle = heads
    if is_staggered:  # jobs that read the same keys must start close together, to share L2
        return Schedule(tiles, combines, partials, swizzle_heads=1, staggered_jobs=ctas)
    if is_prefill:
        order, is_mixed = _prefill_order(metadata, tiles[SEQUENCE], kv_tiles, tile_tokens)
        tiles = tiles.take(order, 1)
        if not is_mixed:
            keys = min(metadata.max_kv_len, 2 * (spec.window or spec.chunk or MAX_TOKENS))
            swizzle = swizzle_heads(spec, heads, keys)
            # The last heads' longest tiles must not outlast the rest of those heads' work.
            if swizzle < heads and swizzle * np.add.reduce(kv_tiles) < ctas * largest(kv_tiles):
                swizzle = heads
    elif len(kv_tiles) * heads > ctas:  # else all start at once
        tiles = tiles.take((-kv_tiles).argsort(kind="stable"), 1)
    return Schedule(tiles, combines, partials, swizzle)


def bounds(capacity: Capacity, heads: int, geometry: Geometry) -> tuple[int, int]:
    """The most work tiles and partials that a batch within the capacity can need."""
    tiles = 2 * (capacity.tokens // geometry.tile_tokens + capacity.sequences + 1)
    extra = 2 * (SPLITS_PER_CTA * geometry.ctas // heads + 1)
    most_sharing = capacity.sequences * min(capacity.max_query_len, geometry.tile_tokens // 2)
    split_tokens = extra * min(geometry.tile_tokens, capacity.tokens)
    return tiles + extra, 2 * (split_tokens + min(most_sharing, capacity.tokens))


def work_tiles(metadata: AttentionMetadata, tile_tokens: int, kv_offsets: Ints) -> Ints:
    """One column per tile; a sequence's last comes first. Padding is a sequence with no keys."""
    queries, keys = metadata.query_lens, metadata.kv_lens
    count, padding = len(queries), metadata.num_tokens - metadata.total_queries
    tiles = np.zeros((SEQUENCE + 1, count + (padding > 0)), np.int64)
    real = tiles[:, :count] if padding else tiles
    tiles[SPLIT], tiles[SEQUENCE] = -1, np.arange(tiles.shape[1])
    real[TOKENS], real[POSITION], real[KEY_END] = queries, keys - queries, keys
    real[KV_OFFSET] = kv_offsets
    if padding:
        tiles[TOKENS, -1] = padding
    np.add.accumulate(tiles[TOKENS, :-1], out=tiles[FIRST_TOKEN, 1:])
    visibility = metadata.visibility
    if max(metadata.max_query_len, padding) > tile_tokens or np.count_nonzero(queries) < count:
        counts = (tiles[TOKENS] + (tile_tokens - 1)) // tile_tokens
        tiles = tiles.repeat(counts, 1)
        skipped = (counts.cumsum().repeat(counts) - np.arange(1, tiles.shape[1] + 1)) * tile_tokens
        tiles[FIRST_TOKEN] += skipped
        tiles[POSITION] += skipped
        tiles[TOKENS] = np.minimum(tiles[TOKENS] - skipped, tile_tokens)
        if visibility.window_right < MAX_TOKENS:
            last_positions = tiles[POSITION] + tiles[TOKENS] - 1
            _, span_ends = _spans_around(metadata, tiles, last_positions)
            tiles[KEY_END] = visibility.key_end(last_positions, tiles[KEY_END], span_ends)
    if metadata.spec.window or metadata.spec.chunk:
        span_starts, _ = _spans_around(metadata, tiles, tiles[POSITION])
        first_seen = visibility.first_key(tiles[POSITION], span_starts) // 16 * 16
        tiles[KEY_BEGIN] = np.minimum(first_seen, tiles[KEY_END])
    return tiles


def _spans_around(
    metadata: AttentionMetadata, tiles: Ints, positions: Ints
) -> tuple[Ints | None, Ints | None]:
    if metadata.spans is None:
        return None, None
    return metadata.spans.around(np.minimum(tiles[SEQUENCE], len(metadata.kv_lens) - 1), positions)


def _members_first(tiles: Ints, cascade: Cascade) -> Ints:
    """Moves each member's one work tile to the front, and starts its keys after the prefix."""
    own = tiles[SEQUENCE].searchsorted(cascade.members)
    is_other = np.ones(tiles.shape[1], bool)
    is_other[own] = False
    tiles = tiles.take(np.concatenate([own, is_other.nonzero()[0]]), 1)
    tiles[KEY_BEGIN, : len(own)] = cascade.keys
    return tiles


def _assign_partials(
    tiles: Ints, splits: Ints, cascade: Cascade | None, max_query_len: int
) -> tuple[Ints, int]:
    """Fills in `COMBINE`, and `SPLIT` as the number of each tile's first split."""
    parts = splits
    tiles[SPLIT] += splits > 1
    if cascade:
        parts, members = splits.copy(), len(cascade.members)
        parts[:members] += cascade.splits
        tiles[SPLIT, :members] = cascade.splits
    combined = (parts > 1).nonzero()[0]
    tokens, parts = tiles[FIRST_TOKEN][combined], parts[combined]
    if max_query_len == 1:
        tiles[COMBINE][combined] = np.arange(len(combined))
    else:
        counts = tiles[TOKENS][combined]
        tiles[COMBINE][combined] = counts.cumsum() - counts
        tokens, parts = ragged_arange(tokens, counts), parts.repeat(counts)
    combines, ends = np.zeros((len(parts), COMBINE_INTS), np.int64), parts.cumsum()
    combines[:, 0], combines[:, 1], combines[:, 2] = tokens, ends - parts, parts
    return combines, int(ends[-1])


def _prefill_order(
    metadata: AttentionMetadata, sequences: Ints, kv_tiles: Ints, tile_tokens: int
) -> tuple[Ints, bool]:
    """Longest first, but a sequence's tiles together, as they read the same keys.

    Decode waits for memory and prefill for arithmetic, so a step with both interleaves them.
    """
    longest = np.zeros(len(metadata.query_lens) + 1, np.int64)
    np.minimum.at(longest, sequences, -kv_tiles)
    order = longest[sequences].argsort(kind="stable")
    if metadata.query_lens.item(metadata.query_lens.argmin()) > tile_tokens:
        return order, False
    is_prefill = metadata.query_lens.take(sequences[order], mode="clip") > tile_tokens
    kv_tiles = kv_tiles[order]
    prefill = (kv_tiles * is_prefill).cumsum()
    decode = kv_tiles.cumsum() - prefill
    all_prefill, all_decode = int(prefill[-1]), int(decode[-1])
    if not all_prefill or all_decode * 16 < all_prefill:
        return order, False
    if metadata.spec.kv_dtype:  # at half the bytes, memory keeps up with decodes that end the step
        return order, True
    pace = PREFILL_ENDS_AT * all_decode / all_prefill
    due = np.where(is_prefill, (prefill - kv_tiles) * pace, decode - kv_tiles)
    return order[due.argsort(kind="stable")], True

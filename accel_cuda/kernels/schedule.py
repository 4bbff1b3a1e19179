"""Cutting a packed or paged step into entries that fill the chip evenly."""

from collections.abc import Hashable

import numpy as np
from accel.attn.step import Step

from accel.attn.batch import MAX_REMEMBERED, MAX_TOKENS, Capacity
from accel.attn.spec import AttentionSpec
from accel.attn.tables import Ints, ranges
from accel_cuda.kernels.entries import (
    FIRST_TOKEN,
    KEY_BEGIN,
    KEY_END,
    KEY_SOURCE,
    MERGE,
    MERGE_INTS,
    NO_MERGES,
    PIECE,
    PIECES_PER_WORKER,
    POSITION,
    SEQUENCE,
    TOKENS,
    Geometry,
    Schedule,
    cheaper_pieces,
    count_pieces,
    cut,
    reach,
)
from accel_cuda.kernels.prefixes import Sharing

PREFILL_ENDS_AT = 0.75  # of a mixed step, so that its long entries are not the last
L2_BYTES = 16 << 20  # of keys and values that running entries can expect to find cached
REMEMBERED_DECODES = 16
_decodes: dict[Hashable, Schedule] = {}


def schedule(
    step: Step, geometry: Geometry, key_sources: Ints, sharing: Sharing | None
) -> Schedule:
    """Every row of q, padding too, is written exactly once per head.

    This runs at every step of a server, and its cost is the number of calls into numpy. So a
    decode step takes the cuts of an earlier one, until some sequence grows into another tile.
    """
    heads, (tile_tokens, tile_keys) = step.spec.num_kv_heads, geometry[:2]
    queries, keys = step.query_lens, step.kv_lens
    is_decode = 0 < step.max_query_len <= tile_tokens and len(queries) <= MAX_REMEMBERED
    if not is_decode or step.spec.window is not None:
        return _new_schedule(step, geometry, key_sources, sharing)
    own_keys, shared = keys, None
    if sharing:
        own_keys, shared = keys.copy(), (sharing.prefixes, sharing.members.tobytes())
        own_keys[sharing.members] -= sharing.keys
    negated_steps = own_keys // -tile_keys
    key = geometry, heads, step.num_tokens, queries.tobytes(), negated_steps.tobytes(), shared
    if (earlier := _decodes.get(key)) is None:
        earlier = _new_schedule(step, geometry, key_sources, sharing)
        if len(_decodes) >= REMEMBERED_DECODES:
            _decodes.clear()
        open_ended = earlier.entries.copy()
        ends = open_ended[KEY_END]
        ends[ends == keys.take(open_ended[SEQUENCE], mode="clip")] = MAX_TOKENS
        _decodes[key] = Schedule(open_ended, *earlier[1:])
        return earlier
    entries = earlier.entries.copy()
    owners, ends = entries[SEQUENCE], entries[KEY_END]  # padding is clipped, and has no keys
    np.minimum(ends, keys.take(owners, mode="clip"), out=ends)
    (keys - queries).take(owners, out=entries[POSITION], mode="clip")
    key_sources.take(owners, out=entries[KEY_SOURCE], mode="clip")
    return Schedule(entries, *earlier[1:])


def _new_schedule(
    step: Step, geometry: Geometry, key_sources: Ints, sharing: Sharing | None
) -> Schedule:
    spec, heads = step.spec, step.spec.num_kv_heads
    tile_tokens, tile_keys, workers, token_steps = geometry
    tiles = _tiles(step, tile_tokens, key_sources)
    if not tiles.shape[1]:
        return Schedule(tiles, NO_MERGES, 0, heads)
    if sharing:
        tiles = _members_first(tiles, sharing)

    steps = (tiles[KEY_END] - tiles[KEY_BEGIN] + (tile_keys - 1)) // tile_keys
    pieces, merges, slots = count_pieces(steps, heads, workers), NO_MERGES, 0
    if pieces is not None and token_steps and step.max_query_len > 1:
        pieces = cheaper_pieces(pieces, steps, tiles[TOKENS], heads, geometry)
    if pieces is not None:
        merges, slots = _assign_slots(tiles, pieces, sharing, step.max_query_len)
        tiles, steps = cut(tiles, steps, pieces, tile_keys)
    elif sharing:
        merges, slots = _assign_slots(tiles, np.ones_like(steps), sharing, step.max_query_len)
    if sharing:
        tiles = np.concatenate([tiles, sharing.entries], 1)
        steps = np.concatenate([steps, sharing.steps])
        key_sources.take(tiles[SEQUENCE], out=tiles[KEY_SOURCE], mode="clip")
    if step.device_kv_lens is not None and spec.window is not None:
        # The true window may begin sooner than the one that the upper bounds gave.
        tiles[KEY_BEGIN, tiles[PIECE] <= 0] = 0

    section = heads
    if step.max_query_len > tile_tokens:
        order, is_mixed = _prefill_order(step, tiles[SEQUENCE], steps, tile_tokens)
        tiles = tiles.take(order, 1)
        if not is_mixed:
            section = section_heads(
                spec, heads, min(step.max_kv_len, 2 * (spec.window or MAX_TOKENS))
            )
    elif len(steps) * heads > workers:  # else all start at once
        tiles = tiles.take((-steps).argsort(kind="stable"), 1)
    return Schedule(tiles, merges, slots, section)


def section_heads(spec: AttentionSpec, heads: int, keys: int) -> int:
    """The largest divisor of `heads` whose keys and values stay in the L2 cache together."""
    head_bytes = keys * (spec.head_size + spec.value_head_size) * spec.dtype.itemsize
    most = min(heads, max(1, L2_BYTES // max(head_bytes, 1)))
    return next(count for count in range(most, 0, -1) if heads % count == 0)


def bounds(capacity: Capacity, heads: int, geometry: Geometry) -> tuple[int, int]:
    """The most entries and slots that a batch within the capacity can need."""
    tiles = 2 * (capacity.tokens // geometry.tile_tokens + capacity.sequences + 1)
    extra = 2 * (PIECES_PER_WORKER * geometry.workers // heads + 1)
    most_sharing = capacity.sequences * min(capacity.max_query_len, geometry.tile_tokens // 2)
    cut_tokens = extra * min(geometry.tile_tokens, capacity.tokens)
    return tiles + extra, 2 * (cut_tokens + min(most_sharing, capacity.tokens))


def _tiles(step: Step, tile_tokens: int, key_sources: Ints) -> Ints:
    """One column per tile; a sequence's last comes first. Padding is a sequence with no keys."""
    queries, keys = step.query_lens, step.kv_lens
    count, padding = len(queries), step.num_tokens - step.total_queries
    tiles = np.zeros((9, count + (padding > 0)), np.int64)
    real = tiles[:, :count] if padding else tiles
    tiles[PIECE], tiles[SEQUENCE] = -1, np.arange(tiles.shape[1])
    real[TOKENS], real[POSITION], real[KEY_END] = queries, keys - queries, keys
    real[KEY_SOURCE] = key_sources
    if padding:
        tiles[TOKENS, -1] = padding
    np.add.accumulate(tiles[TOKENS, :-1], out=tiles[FIRST_TOKEN, 1:])
    left, right = reach(step.spec)
    if max(step.max_query_len, padding) > tile_tokens or np.count_nonzero(queries) < count:
        counts = (tiles[TOKENS] + (tile_tokens - 1)) // tile_tokens
        tiles = tiles.repeat(counts, 1)
        skipped = (counts.cumsum().repeat(counts) - np.arange(1, tiles.shape[1] + 1)) * tile_tokens
        tiles[FIRST_TOKEN] += skipped
        tiles[POSITION] += skipped
        tiles[TOKENS] = np.minimum(tiles[TOKENS] - skipped, tile_tokens)
        if right < MAX_TOKENS:
            last_seen = np.maximum(tiles[POSITION] + tiles[TOKENS] + right, 0)
            tiles[KEY_END] = np.minimum(tiles[KEY_END], last_seen)
    if step.spec.window is not None:
        first_seen = np.maximum(tiles[POSITION] - left, 0) // 16 * 16
        tiles[KEY_BEGIN] = np.minimum(first_seen, tiles[KEY_END])
    return tiles


def _members_first(tiles: Ints, sharing: Sharing) -> Ints:
    """Also takes the shared keys from them. Each has one tile."""
    own = tiles[SEQUENCE].searchsorted(sharing.members)
    is_other = np.ones(tiles.shape[1], bool)
    is_other[own] = False
    tiles = tiles.take(np.concatenate([own, is_other.nonzero()[0]]), 1)
    tiles[KEY_BEGIN, : len(own)] = sharing.keys
    return tiles


def _assign_slots(
    tiles: Ints, pieces: Ints, sharing: Sharing | None, max_query_len: int
) -> tuple[Ints, int]:
    """Fills in `MERGE`, and `PIECE` as the number of each tile's first piece."""
    parts = pieces
    tiles[PIECE] += pieces > 1
    if sharing:
        parts, members = pieces.copy(), len(sharing.members)
        parts[:members] += sharing.pieces
        tiles[PIECE, :members] = sharing.pieces
    merged = (parts > 1).nonzero()[0]
    tokens, parts = tiles[FIRST_TOKEN][merged], parts[merged]
    if max_query_len == 1:
        tiles[MERGE][merged] = np.arange(len(merged))
    else:
        counts = tiles[TOKENS][merged]
        tiles[MERGE][merged] = counts.cumsum() - counts
        tokens, parts = ranges(tokens, counts), parts.repeat(counts)
    merges, ends = np.zeros((len(parts), MERGE_INTS), np.int64), parts.cumsum()
    merges[:, 0], merges[:, 1], merges[:, 2] = tokens, ends - parts, parts
    return merges, int(ends[-1])


def _prefill_order(step: Step, sequences: Ints, steps: Ints, tile_tokens: int) -> tuple[Ints, bool]:
    """Longest first, but a sequence's tiles together, as they read the same keys.

    Decode waits for memory and prefill for arithmetic, so a step with both interleaves them.
    """
    longest = np.zeros(len(step.query_lens) + 1, np.int64)
    np.minimum.at(longest, sequences, -steps)
    order = longest[sequences].argsort(kind="stable")
    is_prefill = step.query_lens.take(sequences[order], mode="clip") > tile_tokens
    steps = steps[order]
    prefill = (steps * is_prefill).cumsum()
    decode = steps.cumsum() - prefill
    all_prefill, all_decode = int(prefill[-1]), int(decode[-1])
    if not all_prefill or all_decode * 16 < all_prefill:
        return order, False
    pace = PREFILL_ENDS_AT * all_decode / all_prefill
    due = np.where(is_prefill, (prefill - steps) * pace, decode - steps)
    return order[due.argsort(kind="stable")], True

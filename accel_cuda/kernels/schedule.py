"""Cutting a packed or paged step into pieces of work that fill the chip evenly.

An *entry* is a tile of query tokens and a range of keys. A kernel runs each entry once per key
head, with the tokens times that head's group of query heads as the rows of one matrix product.
It intersects the range with what causality and the window show, which may leave nothing.

An entry whose `PIECE` is -1 writes the output. Any other writes, for its token `t`, a partial
result to slot `merges[MERGE + t].first_slot + PIECE`, and a second kernel joins each merge's slots.
"""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from accel.attn.batch import MAX_REMEMBERED, MAX_TOKENS, Capacity
from accel.attn.spec import AttentionSpec
from accel.attn.step import Step
from accel.attn.tables import Ints, ranges
from accel_cuda.kernels.prefixes import SharedPrefix, find_shared_prefixes

(
    FIRST_TOKEN,  # a row of q; or -1, and token `t` is `merges[MERGE + t].token`
    TOKENS,
    POSITION,  # of the first token among its sequence's keys
    KEY_BEGIN,
    KEY_END,
    KEY_SOURCE,  # where the sequence starts: in the block ids if paged, else in the rows of k
    MERGE,
    PIECE,
    SEQUENCE,  # for the host alone
) = range(9)
ENTRY_INTS = 8
MERGE_INTS = 4  # token, first_slot, slots, unused

# Costs are in steps: one tile of keys for one entry and head.
MERGE_STEPS = 3  # what the second kernel costs
MIN_PIECE_STEPS = 2
PIECES_PER_WORKER = 2
TOLERATED_IMBALANCE = 1.06
ONE_WAVE_IMBALANCE = 1.15
PREFILL_ENDS_AT = 0.75  # of a mixed step, so that its long entries are not the last
L2_BYTES = 16 << 20  # of keys and values that running entries can expect to find cached


class Geometry(NamedTuple):
    """What a kernel and its chip look like to the scheduler."""

    tile_tokens: int
    tile_keys: int  # a multiple of 16
    workers: int  # thread blocks that run at once


class Schedule(NamedTuple):
    entries: Ints  # [9, entries], in the order in which to start them
    merges: Ints  # [merges, MERGE_INTS]
    slots: int
    section_heads: int  # run all entries for this many key heads before the next heads


NO_MERGES = np.zeros((0, MERGE_INTS), np.int64)
REMEMBERED_DECODES = 16
_decodes: dict[Hashable, Schedule] = {}


def reach(spec: AttentionSpec) -> tuple[int, int]:
    """A query at position `p` sees keys `p - left` to `p + right`."""
    left = min(spec.window or 2 * MAX_TOKENS, 2 * MAX_TOKENS) - 1
    return left, 0 if spec.is_causal else left


def schedule(step: Step, geometry: Geometry, key_sources: Ints) -> Schedule:
    """Every row of q, padding too, is written exactly once per head.

    This runs at every step of a server, and its cost is the number of calls into numpy. So a
    decode step takes the cuts of an earlier one, until some sequence grows into another tile.
    """
    heads, (tile_tokens, tile_keys, workers) = step.spec.num_kv_heads, geometry
    if prefixes := find_shared_prefixes(step, tile_tokens // 2):
        saved = sum((len(members) - 1) * keys for members, keys in prefixes) // tile_keys
        if saved * heads > MERGE_STEPS * workers:
            return _new_schedule(step, geometry, key_sources, prefixes)
    queries, keys = step.query_lens, step.kv_lens
    is_decode = 0 < step.max_query_len <= tile_tokens and len(queries) <= MAX_REMEMBERED
    if not is_decode or step.spec.window is not None:
        return _new_schedule(step, geometry, key_sources, [])
    negated_steps = keys // -tile_keys
    key = geometry, heads, step.num_tokens, queries.tobytes(), negated_steps.tobytes()
    if (earlier := _decodes.get(key)) is None:
        earlier = _new_schedule(step, geometry, key_sources, [])
        if len(_decodes) >= REMEMBERED_DECODES:
            _decodes.clear()
        whole_tiles = earlier.entries.copy()
        whole_tiles[KEY_END] = whole_tiles[KEY_END] // -tile_keys * -tile_keys
        _decodes[key] = Schedule(whole_tiles, *earlier[1:])
        return earlier
    entries = earlier.entries.copy()
    owners, ends = entries[SEQUENCE], entries[KEY_END]  # padding is clipped, and has no keys
    np.minimum(ends, keys.take(owners, mode="clip"), out=ends)
    (keys - queries).take(owners, out=entries[POSITION], mode="clip")
    key_sources.take(owners, out=entries[KEY_SOURCE], mode="clip")
    return Schedule(entries, *earlier[1:])


def _new_schedule(
    step: Step, geometry: Geometry, key_sources: Ints, prefixes: list[SharedPrefix]
) -> Schedule:
    spec, heads = step.spec, step.spec.num_kv_heads
    tile_tokens, tile_keys, workers = geometry
    tiles, sharing = _tiles(step, tile_tokens, key_sources), None
    if not tiles.shape[1]:
        return Schedule(tiles, NO_MERGES, 0, heads)
    if prefixes:
        tiles, sharing = _share(tiles, prefixes, step, tile_tokens)

    steps = (tiles[KEY_END] - tiles[KEY_BEGIN] + (tile_keys - 1)) // tile_keys
    if sharing is None:
        pieces = count_pieces(steps, heads, workers)
    else:  # each kind fills the chip by itself, as a prefix's many rows are costly to merge
        pieces = np.ones(len(steps), np.int64)
        for kind in (slice(-sharing.prefix_tiles), slice(-sharing.prefix_tiles, None)):
            if (cut := count_pieces(steps[kind], heads, workers)) is not None:
                pieces[kind] = cut
    merges, slots = NO_MERGES, 0
    if pieces is not None:
        merges, slots = _assign_slots(tiles, pieces, sharing, step.max_query_len)
        tiles, steps = _cut(tiles, steps, pieces, tile_keys)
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


def count_pieces(steps: Ints, heads: int, workers: int) -> Ints | None:
    """Into how many ranges of keys to cut each tile, or `None` if cutting would not pay."""
    longest_first = sorted(steps.tolist(), reverse=True)
    share = sum(longest_first) * heads / workers
    # Of the longest `wave * workers + 1` pieces of work, some worker gets `wave + 1`.
    firsts = range(0, len(steps) * heads, workers)
    uncut = max([wave * longest_first[at // heads] for wave, at in enumerate(firsts, 1)])
    if uncut <= max(share, 1) * TOLERATED_IMBALANCE + MERGE_STEPS:
        return None
    if len(steps) * heads <= workers:
        even = [(each, int(each / max(share, 1) + 1e-6) or 1) for each in steps.tolist()]
        pieces = [count for _, count in even]
        longest = max([each / count for each, count in even])
        if longest <= share * ONE_WAVE_IMBALANCE + 1 and sum(pieces) * heads <= workers:
            return np.array(pieces)
    size = max(int(share / PIECES_PER_WORKER) + 1, MIN_PIECE_STEPS)
    return None if longest_first[0] <= size else np.maximum((steps + (size - 1)) // size, 1)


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


class _Sharing(NamedTuple):
    """The first tiles are the members', group by group, and the last are the prefixes'."""

    prefix_of: Ints  # for each member's tile, a tile of its prefix
    prefix_tiles: int


def _share(
    tiles: Ints, prefixes: list[SharedPrefix], step: Step, tile_tokens: int
) -> tuple[Ints, _Sharing]:
    """Takes the shared keys from their members' tiles, and adds tiles that read them once."""
    members = [member for prefix in prefixes for member in prefix.members]
    own = tiles[SEQUENCE].searchsorted(members)
    is_other = np.ones(tiles.shape[1], bool)
    is_other[own] = False
    joined = tiles.take(own, 1)
    firsts, counts = joined[FIRST_TOKEN].tolist(), joined[TOKENS].tolist()
    added: list[tuple[int, ...]] = []
    prefix_of = np.empty(len(members), np.int64)
    column = merge = 0
    for group, keys in prefixes:
        columns = slice(column, column + len(group))
        joined[KEY_BEGIN, columns], prefix_of[columns] = keys, tiles.shape[1] + len(added)
        source, total, last = (
            int(joined[KEY_SOURCE, column]),
            sum(counts[columns]),
            columns.stop - 1,
        )
        are_adjacent = firsts[last] + counts[last] - firsts[column] == total
        for at in range(0, total, tile_tokens):
            first, tokens = (
                firsts[column] + at if are_adjacent else -1,
                min(tile_tokens, total - at),
            )
            added.append((first, tokens, keys, 0, keys, source, merge + at, -1, len(step.kv_lens)))
        column, merge = columns.stop, merge + total
    tiles = np.concatenate([joined, tiles.compress(is_other, 1), np.array(added).T], 1)
    return tiles, _Sharing(prefix_of, len(added))


def _assign_slots(
    tiles: Ints, pieces: Ints, sharing: _Sharing | None, max_query_len: int
) -> tuple[Ints, int]:
    """Fills in `MERGE`, and `PIECE` as the number of each tile's first piece."""
    parts = pieces
    tiles[PIECE] += pieces > 1
    if sharing:
        members, before = len(sharing.prefix_of), pieces[sharing.prefix_of]
        parts = pieces[: -sharing.prefix_tiles].copy()
        parts[:members] += before
        tiles[PIECE, :members], tiles[PIECE, len(parts) :] = before, 0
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


def _cut(tiles: Ints, steps: Ints, pieces: Ints, tile_keys: int) -> tuple[Ints, Ints]:
    entries = tiles.repeat(pieces, 1)
    index = np.arange(entries.shape[1]) - (pieces.cumsum() - pieces).repeat(pieces)
    steps, pieces = steps.repeat(pieces), pieces.repeat(pieces)
    before = steps * index
    first, end = before // pieces, (before + steps) // pieces
    begins, ends, numbers = entries[KEY_BEGIN], entries[KEY_END], entries[PIECE]
    np.minimum(ends, begins + end * tile_keys, out=ends)
    begins += first * tile_keys
    numbers += index
    return entries, end - first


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

"""Cutting a packed or paged step into pieces of work that fill the chip evenly.

An *entry* is a tile of query tokens and a range of keys. A kernel runs each entry once per key
head, with the tokens times that head's group of query heads as the rows of one matrix product.
It intersects the range with what causality and the window show, which may leave nothing.

An entry whose `PIECE` is -1 writes the output. Any other writes, for its token `t`, a partial
result to slot `merges[MERGE + t].first_slot + PIECE`, and a second kernel joins each merge's slots.
"""

from typing import NamedTuple

import numpy as np

from accel.attn.batch import MAX_TOKENS, Capacity
from accel.attn.spec import AttentionSpec
from accel.attn.step import Step
from accel.attn.tables import Ints, offsets, ranges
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


def reach(spec: AttentionSpec) -> tuple[int, int]:
    """A query at position `p` sees keys `p - left` to `p + right`."""
    left = min(spec.window or 2 * MAX_TOKENS, 2 * MAX_TOKENS) - 1
    return left, 0 if spec.is_causal else left


def schedule(step: Step, geometry: Geometry, key_sources: Ints) -> Schedule:
    """Every row of q, padding too, is written exactly once per head."""
    spec, heads = step.spec, step.spec.num_kv_heads
    tiles = _tiles(step, geometry.tile_tokens, key_sources)
    if not tiles.shape[1]:
        return Schedule(tiles, NO_MERGES, 0, heads)
    prefixes = find_shared_prefixes(step, geometry.tile_tokens // 2)
    saved = sum((len(members) - 1) * keys for members, keys in prefixes) // geometry.tile_keys
    sharing = None
    if saved * heads > MERGE_STEPS * geometry.workers:
        tiles, sharing = _share(tiles, prefixes, step, geometry.tile_tokens)

    steps = (tiles[KEY_END] - tiles[KEY_BEGIN] + (geometry.tile_keys - 1)) // geometry.tile_keys
    if sharing is None:
        pieces = count_pieces(steps, heads, geometry.workers)
    else:  # each kind fills the chip by itself, as a prefix's many rows are costly to merge
        kinds = steps[: -sharing.prefix_tiles], steps[-sharing.prefix_tiles :]
        counts = ((count_pieces(kind, heads, geometry.workers), len(kind)) for kind in kinds)
        pieces = np.concatenate([[1] * tiles if cut is None else cut for cut, tiles in counts])
    merges, slots = NO_MERGES, 0
    if pieces is not None:
        merges, slots = _assign_slots(tiles, pieces, sharing)
        tiles, steps = _cut(tiles, steps, pieces, geometry.tile_keys)
    if step.device_kv_lens is not None and spec.window is not None:
        # The true window may begin sooner than the one that the upper bounds gave.
        tiles[KEY_BEGIN, tiles[PIECE] <= 0] = 0

    if step.max_query_len <= geometry.tile_tokens:
        order = (-steps).argsort(kind="stable")
        return Schedule(tiles.take(order, 1), merges, slots, heads)
    is_prefill = np.append(step.query_lens, 0)[tiles[SEQUENCE]] > geometry.tile_tokens
    order, is_mixed = _prefill_order(tiles[SEQUENCE], steps, is_prefill)
    span = min(step.max_kv_len, 2 * (spec.window or MAX_TOKENS))
    section = heads if is_mixed else section_heads(spec, heads, span)
    return Schedule(tiles.take(order, 1), merges, slots, section)


def section_heads(spec: AttentionSpec, heads: int, keys: int) -> int:
    """The largest divisor of `heads` whose keys and values stay in the L2 cache together."""
    head_bytes = keys * (spec.head_size + spec.value_head_size) * spec.dtype.itemsize
    most = min(heads, max(1, L2_BYTES // max(head_bytes, 1)))
    return next(count for count in range(most, 0, -1) if heads % count == 0)


def bounds(capacity: Capacity, heads: int, geometry: Geometry) -> tuple[int, int]:
    """The most entries and slots that a batch within the capacity can need."""
    tiles = 2 * (capacity.tokens // geometry.tile_tokens + capacity.sequences + 1)
    extra = 2 * (PIECES_PER_WORKER * geometry.workers // heads + 1)
    return tiles + extra, 2 * (extra * min(geometry.tile_tokens, capacity.tokens) + capacity.tokens)


def count_pieces(steps: Ints, heads: int, workers: int) -> Ints | None:
    """Into how many ranges of keys to cut each tile, or `None` if cutting would not pay."""
    longest_first = np.sort(steps)[::-1].tolist()
    share = sum(longest_first) * heads / workers
    # Of the longest `wave * workers + 1` pieces of work, some worker gets `wave + 1`.
    firsts = range(0, len(steps) * heads, workers)
    uncut = max([wave * longest_first[at // heads] for wave, at in enumerate(firsts, 1)])
    if uncut <= max(share, 1) * TOLERATED_IMBALANCE + MERGE_STEPS:
        return None
    if len(steps) * heads <= workers:
        pieces = np.maximum(steps / max(share, 1) + 1e-6, 1).astype(np.int64)
        is_even = (steps / pieces).max() <= share * ONE_WAVE_IMBALANCE + 1
        if is_even and pieces.sum() * heads <= workers:
            return pieces
    size = max(int(share / PIECES_PER_WORKER) + 1, MIN_PIECE_STEPS)
    return None if longest_first[0] <= size else np.maximum((steps + (size - 1)) // size, 1)


def _tiles(step: Step, tile_tokens: int, key_sources: Ints) -> Ints:
    """One column per tile; a sequence's last comes first. Padding is a sequence with no keys."""
    queries, keys = step.query_lens, step.kv_lens
    count, padding = len(queries), step.num_tokens - step.total_queries
    tiles = np.zeros((9, count + (padding > 0)), np.int64)
    real = tiles[:, :count]
    tiles[FIRST_TOKEN] = step.query_starts[: tiles.shape[1]]
    real[TOKENS], real[POSITION], real[KEY_END] = queries, keys - queries, keys
    real[KEY_SOURCE], tiles[PIECE], tiles[SEQUENCE] = key_sources, -1, np.arange(tiles.shape[1])
    if padding:
        tiles[TOKENS, -1] = padding
    left, right = reach(step.spec)
    if max(step.max_query_len, padding) > tile_tokens or np.count_nonzero(queries) < count:
        counts = (tiles[TOKENS] + (tile_tokens - 1)) // tile_tokens
        tiles = tiles.repeat(counts, 1)
        skipped = ranges(1 - counts, counts) * -tile_tokens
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
    added: list[tuple[int, ...]] = []
    prefix_of = np.empty(len(members), np.int64)
    first = merge = 0
    for group, keys in prefixes:
        columns = slice(first, first + len(group))
        joined[KEY_BEGIN, columns], prefix_of[columns] = keys, tiles.shape[1] + len(added)
        source, end = joined[KEY_SOURCE, first], merge + int(joined[TOKENS, columns].sum())
        for at in range(merge, end, tile_tokens):
            tokens = min(tile_tokens, end - at)
            added.append((-1, tokens, keys, 0, keys, source, at, -1, len(step.query_lens)))
        first, merge = columns.stop, end
    tiles = np.concatenate([joined, tiles[:, is_other], np.array(added).T], 1)
    return tiles, _Sharing(prefix_of, len(added))


def _assign_slots(tiles: Ints, pieces: Ints, sharing: _Sharing | None) -> tuple[Ints, int]:
    """Fills in `MERGE`, and `PIECE` as the number of each tile's first piece."""
    own = tiles.shape[1] - (sharing.prefix_tiles if sharing else 0)
    parts = pieces[:own].copy()
    tiles[PIECE] = np.where(pieces > 1, 0, -1)
    if sharing:
        members, before = len(sharing.prefix_of), pieces[sharing.prefix_of]
        parts[:members] += before
        tiles[PIECE, :members], tiles[PIECE, own:] = before, 0
    tokens = tiles[TOKENS, :own] * (parts > 1)
    firsts = offsets(tokens)
    tiles[MERGE, :own] = firsts[:-1]
    merges = np.zeros((firsts[-1], MERGE_INTS), np.int64)
    merges[:, 0] = (tiles[FIRST_TOKEN, :own] - firsts[:-1]).repeat(tokens) + np.arange(len(merges))
    merges[:, 2] = parts.repeat(tokens)
    slots = offsets(merges[:, 2])
    merges[:, 1] = slots[:-1]
    return merges, int(slots[-1])


def _cut(tiles: Ints, steps: Ints, pieces: Ints, tile_keys: int) -> tuple[Ints, Ints]:
    entries, index = tiles.repeat(pieces, 1), ranges(0, pieces)
    steps, pieces = steps.repeat(pieces), pieces.repeat(pieces)
    before = steps * index
    first, end = before // pieces, (before + steps) // pieces
    np.minimum(entries[KEY_END], entries[KEY_BEGIN] + end * tile_keys, out=entries[KEY_END])
    entries[KEY_BEGIN] += first * tile_keys
    entries[PIECE] += index
    return entries, end - first


def _prefill_order(sequences: Ints, steps: Ints, is_prefill: Ints) -> tuple[Ints, bool]:
    """Longest first, but a sequence's tiles together, as they read the same keys.

    Decode waits for memory and prefill for arithmetic, so a step with both interleaves them.
    """
    longest = np.zeros(sequences.max() + 1, np.int64)
    np.maximum.at(longest, sequences, steps)
    order = (-longest[sequences]).argsort(kind="stable")
    is_prefill, steps = is_prefill[order], steps[order]
    prefill, decode = (steps * is_prefill).cumsum(), (steps * ~is_prefill).cumsum()
    if not prefill[-1] or decode[-1] * 16 < prefill[-1]:
        return order, False
    due = np.where(
        is_prefill,
        (prefill - steps) * (PREFILL_ENDS_AT / prefill[-1]),
        (decode - steps) / decode[-1],
    )
    return order[due.argsort(kind="stable")], True

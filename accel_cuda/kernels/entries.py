"""The pieces of work that our kernels take, and the cutting of long ones.

An *entry* is a tile of query tokens and a range of keys. A kernel runs each entry once per key
head, with the tokens times that head's group of query heads as the rows of one matrix product.
It intersects the range with what causality and the window show, which may leave nothing.

An entry whose `PIECE` is -1 writes the output. Any other writes, for its token `t`, a partial
result to slot `merges[MERGE + t].first_slot + PIECE`, and a later kernel joins each merge's slots.
"""

from typing import NamedTuple

import numpy as np

from accel.attn.batch import MAX_TOKENS
from accel.attn.spec import AttentionSpec
from accel.attn.tables import Ints

(
    FIRST_TOKEN,  # a row of q; or -1, and token `t` is `merges[MERGE + t].token`
    TOKENS,
    POSITION,  # of the first token among its sequence's keys
    KEY_BEGIN,
    KEY_END,
    KEY_SOURCE,  # where the sequence starts: in the block ids if paged, else in the rows of k
    MERGE,
    PIECE,
    SEQUENCE,  # for the host alone; a shared prefix's is its first member
) = range(9)
ENTRY_INTS = 8
MERGE_INTS = 4  # token, first_slot, slots, unused
NO_ENTRIES, NO_MERGES = np.zeros((9, 0), np.int64), np.zeros((0, MERGE_INTS), np.int64)

# Costs are in steps: one tile of keys for one entry and head.
MERGE_STEPS = 3  # what the second kernel costs
MIN_PIECE_STEPS = 2
PIECES_PER_WORKER = 2
COSTLY_PIECE_STEPS = 3  # what a piece's partial results must cost its worker to be weighed
TOLERATED_IMBALANCE = 1.06
ONE_WAVE_IMBALANCE = 1.15


class Geometry(NamedTuple):
    """What a kernel and its chip look like to the scheduler."""

    tile_tokens: int
    tile_keys: int  # a multiple of 16
    workers: int  # thread blocks that run at once
    token_steps: float = 0  # what one token's partial result adds to the whole launch


class Schedule(NamedTuple):
    entries: Ints  # [9, entries], in the order in which to start them
    merges: Ints  # [merges, MERGE_INTS]
    slots: int
    section_heads: int  # run all entries for this many key heads before the next heads
    sequences: Ints | None = None  # from here on, for the decode kernel: see shares.py
    share: int = 0
    teams: int = 0


def reach(spec: AttentionSpec) -> tuple[int, int]:
    """A query at position `p` sees keys `p - left` to `p + right`."""
    left = min(spec.window or 2 * MAX_TOKENS, 2 * MAX_TOKENS) - 1
    return left, 0 if spec.is_causal else left


def count_pieces(steps: Ints, heads: int, workers: int) -> Ints | None:
    """Into how many ranges of keys to cut each tile, or `None` if cutting would not pay."""
    longest_first = sorted(steps.tolist(), reverse=True)
    share = sum(longest_first) * heads / workers
    uncut = _longest_turn(longest_first, heads, workers)
    if uncut <= max(share, 1) * TOLERATED_IMBALANCE + MERGE_STEPS:
        return None
    if len(steps) * heads <= workers:
        even = [(each, int(each / max(share, 1) + 1e-6) or 1) for each in steps.tolist()]
        pieces = [count for _, count in even]
        longest = max([each / count for each, count in even])
        if longest <= share * ONE_WAVE_IMBALANCE + 1 and sum(pieces) * heads <= workers:
            return np.array(pieces) if max(pieces) > 1 else None
    size = max(int(share / PIECES_PER_WORKER) + 1, MIN_PIECE_STEPS)
    return None if longest_first[0] <= size else np.maximum((steps + (size - 1)) // size, 1)


def cheaper_pieces(
    pieces: Ints, steps: Ints, tokens: Ints, heads: int, geometry: Geometry
) -> Ints | None:
    """Fewer for tiles of many tokens, if their partial results would cost more than they save."""
    costs = tokens * geometry.token_steps
    is_costly = (pieces > 1) & (costs * geometry.workers > COSTLY_PIECE_STEPS * heads)
    if not np.count_nonzero(is_costly):
        return pieces

    def time(option: Ints) -> float:
        lengths = sorted((-(-steps // option)).repeat(option).tolist(), reverse=True)
        even = sum(lengths) * heads / geometry.workers
        partials = (costs * option)[option > 1].sum()
        longest = _longest_turn(lengths, heads, geometry.workers)
        return float(max(even, longest) + (partials and partials + MERGE_STEPS))

    best = min((np.where(is_costly, n, pieces) for n in (1, (pieces + 1) // 2, pieces)), key=time)
    return best if np.count_nonzero(best > 1) else None


def _longest_turn(longest_first: list[int], heads: int, workers: int) -> int:
    """Of the longest `wave * workers + 1` pieces of work, some worker gets `wave + 1`."""
    firsts = range(0, len(longest_first) * heads, workers)
    return max([wave * longest_first[at // heads] for wave, at in enumerate(firsts, 1)])


def cut(tiles: Ints, steps: Ints, pieces: Ints, tile_keys: int) -> tuple[Ints, Ints]:
    """The entries and their steps. A tile's `PIECE` is the number of its first piece."""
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

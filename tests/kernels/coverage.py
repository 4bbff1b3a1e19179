"""Reads a work list as the kernels do, and checks that each query sees each of its keys once."""

import numpy as np
import torch

from accel.attn.mask import Spans, Visibility
from accel.kernels import CtaGroups, Geometry, InterpreterRuntime, partial_cost
from accel.kernels.schedule import worklist
from accel.utils.index import ragged_arange
from accel_cuda.kernels.device_runtime import described_target
from tests.support import make_spec

RUNTIME = InterpreterRuntime(torch.device("cpu"), described_target((9, 0)))
LLAMA = {"num_heads": 32, "num_kv_heads": 8, "head_size": 128}
PARTIAL_COST = partial_cost(make_spec("paged", **LLAMA))
# Each card's geometry, and its CTA groups if it has a stream-K kernel for up to 4 queries.
CARDS = {
    "h100": (Geometry(48, 64, 132, PARTIAL_COST, staggered_tiles=512), CtaGroups(64, 33)),
    "h100-triton": (Geometry(4, 64, 3 * 132), None),
    "a100": (Geometry(16, 64, 2 * 108), CtaGroups(128, 13, 1)),
    "l4": (Geometry(32, 64, 58), None),
}


def check_coverage(work, spec, query_lens, kv_lens, tables, table, groups=None, spans=None):
    """`tables` are the sequences' own. `table` is the flat one that the list's offsets lead to."""
    ints = work.buffer.numpy().astype(np.int64)
    query_lens, kv_lens = np.array(query_lens, int), np.array(kv_lens, int)
    visibility, block_size = Visibility.of(spec), spec.block_size
    owners = np.arange(len(query_lens)).repeat(query_lens)
    positions = ragged_arange(kv_lens - query_lens, query_lens)
    around = Spans(spans).around(owners, positions) if spans else ()
    wanted_begin, wanted_end = visibility.key_range(positions, kv_lens[owners], *around)

    assert bool(work.query_rows_at) == (spec.has_spans or spec.has_mask) or not len(owners)
    rows = np.tile([2**30, 0, 0, 0], (ints[worklist.END_TOKEN], 1))
    if work.query_rows_at:
        assert work.query_rows_at % 4 == 0
        rows[: len(owners)] = ints[work.query_rows_at :][: 4 * len(owners)].reshape(-1, 4)
        assert (rows[: len(owners), 2] == ragged_arange(0, query_lens)).all()
    parts, outputs = _tile_parts(work, ints)
    if ints[worklist.RANGE_TILES]:
        ranges = _stream_k_parts(work, ints, visibility, rows, groups)
        parts = [np.concatenate(pair) for pair in zip(parts, ranges, strict=True)]
        outputs = np.concatenate([outputs, ranges[0]])
    assert np.sort(outputs).tolist() == list(range(ints[worklist.END_TOKEN]))
    runs_both = ints[worklist.RANGE_TILES] and ints[worklist.NUM_TILES]
    assert bool(ints[worklist.TILE_CTAS]) == bool(runs_both)
    assert 0 <= ints[worklist.STAGGERED_JOBS] <= ints[worklist.NUM_TILES] * spec.num_kv_heads
    token, position, begin, end, offset = parts
    first, end = visibility.key_range(position, end, rows[token, 0], rows[token, 1])
    begin = np.maximum(begin, first)
    token, position, begin, end, offset = (
        x[end > begin] for x in (token, position, begin, end, offset)
    )
    # Only a shared prefix has made-up positions, and by neither kind does a tree reach into it.
    is_moved = position != positions[token]
    assert not (spec.has_alibi and is_moved.any())
    if spec.has_mask:
        tree_starts = np.minimum(position, positions[token]) - rows[token, 2]
        assert (end <= tree_starts)[is_moved].all()

    order = np.lexsort((begin, token))
    token, begin, end, offset = token[order], begin[order], end[order], offset[order]
    is_first = np.diff(token, prepend=-1) != 0
    is_last = np.diff(token, append=2**40) != 0
    assert token[is_first].tolist() == np.flatnonzero(wanted_end > wanted_begin).tolist()
    assert (begin == np.where(is_first, wanted_begin[token], np.roll(end, 1))).all()
    assert (end[is_last] == wanted_end[token[is_last]]).all()

    # Each range is read through its own sequence's blocks, or through an equal part of another's.
    spans = np.stack([owners[token], offset, begin // block_size, (end - 1) // block_size + 1], 1)
    spans = spans[np.any(np.diff(spans, axis=0, prepend=-1), 1)]
    counts = spans[:, 3] - spans[:, 2]
    columns = ragged_arange(spans[:, 2], counts)
    own = tables[spans[:, 0].repeat(counts), columns]
    assert (table[spans[:, 1].repeat(counts) + columns] == own).all()
    assert (ints[worklist.FIRST_TOKEN] == 0) and len(owners) <= ints[worklist.END_TOKEN]


def _tile_parts(work, ints):
    count, combined = ints[worklist.NUM_TILES], ints[worklist.NUM_COMBINES]
    assert count <= work.max_tiles and combined <= work.max_combines
    tiles = ints[worklist.HEADER_INTS :][: 8 * count].reshape(-1, 8)
    combines = ints[work.combines_at :][: 4 * combined].reshape(-1, 4)
    assert (tiles[:, 1] > 0).all()
    first, _, position, begin, end, offset, combine, split = tiles.repeat(tiles[:, 1], 0).T
    within = ragged_arange(0, tiles[:, 1])
    token, is_split = first + within, split >= 0
    records = combines[(combine + within)[is_split]]
    assert ((first[is_split] < 0) | (token[is_split] == records[:, 0])).all()
    assert (split[is_split] < records[:, 2]).all()
    token[is_split] = records[:, 0]
    # Every partial that is combined is written once.
    written = np.sort(records[:, 1] + split[is_split])
    assert written.tolist() == np.sort(ragged_arange(combines[:, 1], combines[:, 2])).tolist()
    assert written.tolist() == list(range(len(written))) and len(written) <= work.max_partials
    outputs = np.concatenate([token[~is_split], combines[:, 0]])
    return (token, position + within, begin, end, offset), outputs


def _stream_k_parts(work, ints, visibility, query_rows, groups):
    rows = ints[work.sequences_at :][: 4 * (work.max_sequences + 1)].reshape(-1, 4)
    kv_tiles, tokens = np.diff(rows[:, 0]), np.diff(rows[:, 1])
    keys, offset = rows[:-1, 2], rows[:-1, 3]
    assert tokens[kv_tiles > 0].all()
    tokens = tokens * (kv_tiles > 0)
    assert groups.most * ints[worklist.RANGE_TILES] >= rows[-1, 0]
    assert rows[-1, 1] == ints[worklist.END_TOKEN]
    span_starts = np.append(query_rows[:, 0], 0)[rows[:-1, 1]]
    begin = visibility.first_key(keys - tokens, span_starts) // groups.box_keys * groups.box_keys
    end = np.minimum(begin + kv_tiles * groups.tile_keys, keys)
    return (
        ragged_arange(rows[:-1, 1], tokens),
        ragged_arange(keys - tokens, tokens),
        *(x.repeat(tokens) for x in (begin, end, offset)),
    )


def padded_tables(kv_lens, block_size, shared_blocks=(), width=None):
    """Distinct blocks, but for the first `shared_blocks[g]` of every sequence in group `g`."""
    width = width or max(-(-max(kv_lens, default=0) // block_size), 1)
    tables = np.arange(len(kv_lens) * width, dtype=np.int32).reshape(-1, width)[::-1].copy()
    for group, count in enumerate(shared_blocks):
        members = tables[group :: len(shared_blocks)]
        members[:, :count] = members[:1, :count]
    return tables


def random_step(rng, most_queries):
    """A spec's fields, lengths, spans and shared blocks of 16, as varied as they come."""
    shared = rng.choice([(), (), (37,), (16, 80), (0, 200)])
    window = None if shared else rng.choice([None, 1, 50, 300])
    count = rng.choice([rng.randint(0, 9), rng.randint(10, 40)])
    query_lens = [rng.choice([1, rng.randint(0, most_queries)]) for _ in range(count)]
    extra = [rng.choice([0, 3, rng.randint(0, 1500), rng.randint(0, 9000)]) for _ in range(count)]
    kv_lens = [16 * max(shared, default=0) * (rng.random() < 0.9) + n for n in extra]
    fields = {"attn_type": rng.choice(["decoder", "encoder"]), "window": window}
    fields |= {"has_mask": rng.random() < 0.3, "has_alibi": rng.random() < 0.1}
    spans = None
    if fields["attn_type"] == "decoder" and (not shared or rng.random() < 0.3):
        fields["chunk"] = rng.choice([None, 1, 40, 1024])
        if rng.random() < 0.6:
            fields |= {"has_spans": True, "window_in_spans": rng.random() < 0.5}
            spans = [_random_spans(rng, keys) for keys in kv_lens]
    return fields, query_lens, kv_lens, spans, shared


def random_geometry(rng):
    sizes = rng.choice([1, 8, 32]), rng.choice([32, 160]), rng.choice([3, 16, 132])
    return Geometry(*sizes, rng.choice([0, 0.02, 0.5]), rng.choice([0, 99]), rng.choice([0, 0.4]))


def _random_spans(rng, keys):
    """Most lie about the last keys, where the queries are."""
    reaches = rng.choices([5, 60, 700], k=2 * rng.choice([0, 1, 2, 5]))
    edges = sorted(max(keys + 3 - rng.randint(0, reach), 0) for reach in reaches)
    return [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]

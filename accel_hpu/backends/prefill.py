"""Prefill in one compiled shape: prompts end to end in a row, kept apart by a bias.

A row's keys are gathered a token at a time, each prompt's cached keys right before its new ones.
So every query sees one unbroken range of the row, whatever its prefix, window, chunk or span, and
the unused tail of a block is never there to be seen. Trees and ALiBi then change the bias.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from accel.plugin import (
    AttentionInputs,
    Bias,
    Ints,
    Layout,
    Result,
    add_sinks,
    indptr,
    ragged_arange,
    to_bias,
    to_device,
)
from accel_hpu.backends.bias import (
    MASKED,
    TILE_BYTES,
    Tile,
    add_alibi,
    cut_into_tiles,
    joined_results,
)
from accel_hpu.backends.fused import TileKernel, can_fuse
from accel_hpu.backends.metadata import BucketedMetadata, padded
from accel_hpu.backends.planner import Pass

HUGE_KEY = 2.0**100  # past this, a score could overflow or outweigh the bias


class RowLayout(NamedTuple):
    """Three arrays with an entry for each query of a row, then two with one for each key."""

    rows: Ints  # the query's row in the step; -1 for padding
    ranks: Ints  # its index among its sequence's queries
    bases: Ints  # the column of its sequence's key 0
    key_sequences: Ints  # -1 for padding
    key_positions: Ints

    @classmethod
    def of(
        cls, metadata: BucketedMetadata, sequences: list[int], queries: int, keys: int
    ) -> "RowLayout":
        members = np.array(sequences, np.int64)
        counts, firsts = metadata.query_lens[members], metadata.first_keys[members]
        key_counts = metadata.kv_lens[members] - firsts
        return cls(
            padded(ragged_arange(metadata.cu_seqlens_q[members], counts), queries, -1),
            padded(ragged_arange(0, counts), queries),
            padded((indptr(key_counts)[:-1] - firsts).repeat(counts), queries),
            padded(members.repeat(key_counts), keys, -1),
            padded(ragged_arange(firsts, key_counts), keys),
        )


class PrefillPass:
    """`rows`, `[batch * query]`, gives the step's query in each place, and -1 for padding."""

    def __init__(self, metadata: BucketedMetadata, planned: Pass, kernel: TileKernel) -> None:
        bucket, members, device = planned.bucket, planned.members, metadata.device
        self._spec, self._kernel = metadata.spec, kernel
        self._keys = bucket.keys(metadata.block_size) // bucket.batch
        is_merged = metadata.planner.settings.merged_prefill
        by_row = [members] if is_merged else [[member] for member in members]
        by_row += [[]] * (bucket.batch - len(by_row))
        layouts = [RowLayout.of(metadata, each, bucket.query, self._keys) for each in by_row]
        layout = RowLayout(*map(np.stack, zip(*layouts, strict=True)))

        self.rows = layout.rows.ravel()
        self._rows = to_device(layout.rows.clip(min=0), device)
        self._slots = _slots(metadata, layout)
        self._first, self._end, self._positions = metadata.key_bounds(layout.rows, layout.bases)
        if self._spec.has_mask:
            self._first_query = self._positions - to_device(layout.ranks, device)
        self._tiles = _tiles(metadata, planned, self._keys)
        self._is_plainly_causal = not (is_merged or bucket.context) and _is_plainly_causal(
            metadata, members
        )
        if self._is_plainly_causal:
            self._is_padding = to_device(layout.rows[..., None] < 0, device)
        # The first layer builds the biases for all layers, unless they are too large to keep.
        width = self._tiles[0].keys.stop - self._tiles[0].keys.start
        self._may_keep = bucket.tokens * width * self._spec.dtype.itemsize <= TILE_BYTES
        self._kept: dict[int, Bias] = {}

    def attend(self, inputs: AttentionInputs) -> Result:
        spec, q = self._spec, inputs.q[self._rows]
        k, v = self._gather(inputs)
        # No bias hides a NaN, so bad keys are cleared, and only the rows that see one get NaN.
        is_bad = ~(k.abs() < HUGE_KEY).all(-1)
        if v is not None:
            is_bad |= ~v.isfinite().all(-1)
        k = k.masked_fill(is_bad[..., None], 0)
        v = k[..., : spec.value_head_size] if v is None else v.masked_fill(is_bad[..., None], 0)

        out, lse = self._attend(q, k, v, inputs)
        sees_bad = self._sees_any(is_bad)
        out = out.masked_fill(sees_bad[..., None], math.nan).flatten(0, 1)
        if lse is None:
            return out, None
        lse = lse.masked_fill(sees_bad, math.nan).flatten(0, 1)
        return (out, lse) if inputs.sinks is None else add_sinks(out, lse, inputs.sinks)

    def _gather(self, inputs: AttentionInputs) -> tuple[torch.Tensor, torch.Tensor | None]:
        """`[batch, keys, kv_heads, size]` each, with no values if latent."""
        if inputs.cache is not None:
            return inputs.cache.gather(self._slots, self._spec.dtype)
        return inputs.k[self._slots], None if self._spec.latent else inputs.v[self._slots]

    def _attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, inputs: AttentionInputs
    ) -> Result:
        needs_lse = self._spec.return_lse or inputs.sinks is not None
        if self._is_plainly_causal:
            out, lse = self._kernel.attend_without_bias(q, k, v, True, needs_lse)
            out = out.masked_fill(self._is_padding[..., None], 0)
            return out, None if lse is None else lse.masked_fill(self._is_padding, -math.inf)
        results = []
        for number, tile in enumerate(self._tiles):
            tensors = q[:, tile.queries], k[:, tile.keys], v[:, tile.keys]
            results.append(self._kernel.attend(*tensors, self._bias(number, inputs), needs_lse))
        return joined_results(results, 1)

    def _bias(self, number: int, inputs: AttentionInputs) -> Bias:
        tile, tree, slopes = self._tiles[number], inputs.mask, inputs.alibi_slopes
        bias = self._kept.get(number) if tree is None else None
        if bias is None:
            bias = to_bias(self._visible(tile, tree)[:, None], self._spec.dtype, floor=MASKED)
            if tree is None and self._may_keep:
                self._kept[number] = bias
        if slopes is None:
            return bias
        distances = self._positions[:, None, tile.queries, None] - self._columns(tile)
        return add_alibi(bias, slopes.view(-1, 1, 1), distances)

    def _visible(self, tile: Tile, tree: torch.Tensor | None) -> torch.Tensor:
        """`[batch, queries, keys]`, of the tile."""
        columns, rows = self._columns(tile), tile.queries
        visible = (columns >= self._first[:, rows, None]) & (columns < self._end[:, rows, None])
        if tree is None:
            return visible
        ranks = columns - self._first_query[:, rows, None]  # negative for a cached key
        in_tree = tree[self._rows[:, rows]].gather(2, ranks.clamp(0, tree.shape[1] - 1))
        return visible & (in_tree | (ranks < 0))

    def _columns(self, tile: Tile) -> torch.Tensor:
        return torch.arange(tile.keys.start, tile.keys.stop, device=self._first.device)

    def _sees_any(self, flags: torch.Tensor) -> torch.Tensor:
        """From `[batch, keys, kv_heads]` to `[batch, query, heads]`."""
        before = torch.nn.functional.pad(flags.int().cumsum(1), (0, 0, 1, 0))
        first, end = (
            before.gather(1, bound[..., None].expand(-1, -1, flags.shape[2]))
            for bound in (self._first, self._end)
        )
        return (end > first)[..., None].expand(-1, -1, -1, self._spec.group_size).flatten(2)


def _slots(metadata: BucketedMetadata, layout: RowLayout) -> torch.Tensor:
    """Where each key of each row lies: in the cache, or among the packed keys."""
    sequences, positions, device = layout.key_sequences, layout.key_positions, metadata.device
    if metadata.spec.layout is Layout.PACKED:
        starts = indptr(metadata.kv_lens)[sequences]
        return to_device(np.where(sequences < 0, 0, starts + positions), device)
    columns, offsets = np.divmod(positions, metadata.block_size)
    blocks = metadata.padded_block_ids(sequences, columns)
    return to_device(offsets, device).add(blocks, alpha=metadata.block_size)


def _tiles(metadata: BucketedMetadata, planned: Pass, keys: int) -> list[Tile]:
    spec, bucket = metadata.spec, planned.bucket
    # A query stands at its own column of the row, moved on by the cached keys before it.
    offsets = range(keys - bucket.query + 1)
    lacks_keys = (metadata.kv_lens < metadata.query_lens)[planned.members].any()
    if lacks_keys or spec.has_spans or metadata.device_kv_lens is not None:
        offsets = range(-keys, keys)
    # A tree's index is int64, and ALiBi is float32 with a plane for each head.
    entry_bytes = max(spec.dtype.itemsize, 8 * spec.has_mask, 4 * spec.num_heads * spec.has_alibi)
    return cut_into_tiles(
        bucket.query, keys, bucket.batch * entry_bytes, metadata.visibility, offsets
    )


def _is_plainly_causal(metadata: BucketedMetadata, members: list[int]) -> bool:
    """Whether the kernel's own causality serves, which skips half the work."""
    spec = metadata.spec
    needs_bias = spec.window or spec.chunk or spec.has_spans or spec.has_mask or spec.has_alibi
    if needs_bias or not (spec.is_causal and can_fuse(spec)) or metadata.device_kv_lens is not None:
        return False
    return bool((metadata.kv_lens == metadata.query_lens)[members].all())

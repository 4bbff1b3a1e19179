"""Prefill in one compiled shape: prompts end to end in a row, kept apart by a bias.

A row's keys are gathered a token at a time, each prompt's cached keys right before its new ones.
So every query sees one unbroken range of the row, whether it has a prefix, a window or no
causality, and the unused tail of a block is never there to be seen.
"""

import math
from collections.abc import Callable

import numpy as np
import torch

from accel.plugin import Ints, Layout, Result, indptr, ragged_arange, to_bias, to_device
from accel_hpu.backends.fused import MASKED, can_fuse, joined, query_tiles
from accel_hpu.backends.metadata import BucketedMetadata, padded
from accel_hpu.backends.planner import Pass

Attend = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | bool], Result]
HUGE_KEY = 2.0**100  # past this, a score could overflow or outweigh the bias


class PrefillPass:
    """`rows`, `[batch, query]`, gives the step's query in each place, and -1 for padding."""

    def __init__(self, metadata: BucketedMetadata, planned: Pass, attend: Attend) -> None:
        bucket, members = planned.bucket, planned.members
        self._spec, self._attend = metadata.spec, attend
        self._keys = bucket.keys(metadata.block_size) // bucket.batch
        is_merged = metadata.planner.settings.merged_prefill
        by_row = [members] if is_merged else [[member] for member in members]
        by_row += [[]] * (bucket.batch - len(by_row))
        rows = (_lay_out(metadata, sequences, bucket.query, self._keys) for sequences in by_row)
        self.rows, owners, from_end, bases, key_owners, keys = map(
            np.stack, zip(*rows, strict=True)
        )

        if metadata.spec.layout is Layout.PAGED:
            columns, places = np.divmod(keys, metadata.block_size)
            self._blocks = metadata.padded_block_ids(key_owners, columns)
        else:  # packed keys are read as blocks of one token
            places = np.zeros_like(keys)
            self._blocks = to_device(indptr(metadata.kv_lens)[key_owners] + keys, metadata.device)
        self._places = to_device(places, metadata.device)

        lengths = metadata.kv_lens_of(owners)
        first, end = metadata.visibility.key_range(
            lengths + to_device(from_end, metadata.device), lengths
        )
        # A fully masked row, as padding is, is shown the first key and cleared afterwards.
        self._is_fully_masked, base = first == end, to_device(bases, metadata.device)
        self._first = (first + base).masked_fill(self._is_fully_masked, 0)
        self._end = (end + base).masked_fill(self._is_fully_masked, 1)

        row_bytes = bucket.batch * self._keys * metadata.spec.dtype.itemsize
        self._tiles = list(query_tiles(bucket.query, row_bytes))
        self._kept: torch.Tensor | bool | None = None
        if not (is_merged or bucket.context) and _is_plainly_causal(metadata, members):
            self._tiles, self._kept = [slice(None)], True

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Result:
        """`q` is `[batch, query, heads, size]`. `k` and `v` are a cache's, or packed."""
        if self._spec.layout is Layout.PACKED:
            k, v = k[:, None], v[:, None]
        where = self._blocks.clamp(0, len(k) - 1), self._places
        k, v = k[where], v[where]
        # No bias hides a NaN, so bad keys are cleared, and only the rows that see one are spoilt.
        is_bad = ~((k.abs() < HUGE_KEY).all(-1) & v.isfinite().all(-1))
        k, v = k.masked_fill(is_bad[..., None], 0), v.masked_fill(is_bad[..., None], 0)

        parts = [self._attend(q[:, tile], k, v, self._pattern(tile)) for tile in self._tiles]
        out = joined([out for out, _ in parts], 1)
        is_spoilt, is_fully_masked = self._sees_any(is_bad), self._is_fully_masked[..., None]
        out = out.masked_fill(is_spoilt[..., None], math.nan).masked_fill(
            is_fully_masked[..., None], 0
        )
        if not (lses := [lse for _, lse in parts if lse is not None]):
            return out, None
        return out, joined(lses, 1).masked_fill(is_spoilt, math.nan).masked_fill(
            is_fully_masked, -math.inf
        )

    def _pattern(self, tile: slice) -> torch.Tensor | bool:
        """The first layer builds the bias for all of them, unless it is too large to keep."""
        if self._kept is not None:
            return self._kept
        columns = torch.arange(self._keys, device=self._first.device)
        visible = (columns >= self._first[:, None, tile, None]) & (
            columns < self._end[:, None, tile, None]
        )
        bias = to_bias(visible, self._spec.dtype, floor=MASKED).values
        if len(self._tiles) == 1:
            self._kept = bias
        return bias

    def _sees_any(self, flags: torch.Tensor) -> torch.Tensor:
        """From `[batch, keys, kv_heads]` to `[batch, query, heads]`."""
        before = torch.nn.functional.pad(flags.int().cumsum(1), (0, 0, 1, 0))
        first, end = (
            before.gather(1, bound[..., None].expand(-1, -1, flags.shape[2]))
            for bound in (self._first, self._end)
        )
        return (end > first)[..., None].expand(-1, -1, -1, self._spec.group_size).flatten(2)


def _lay_out(
    metadata: BucketedMetadata, sequences: list[int], queries: int, keys: int
) -> tuple[Ints, ...]:
    """One row. Padding has the owner -1.

    For each query: its row in the step, its owner, its position less the owner's key count, and
    the column of the owner's key 0. For each key: its owner and its index there.
    """
    members = np.array(sequences, np.int64)
    counts, firsts = metadata.query_lens[members], metadata.first_keys[members]
    spans = metadata.kv_lens[members] - firsts
    return (
        padded(ragged_arange(metadata.cu_seqlens_q[members], counts), queries, -1),
        padded(members.repeat(counts), queries, -1),
        padded(ragged_arange(-counts, counts), queries),
        padded((indptr(spans)[:-1] - firsts).repeat(counts), queries),
        padded(members.repeat(spans), keys, -1),
        padded(ragged_arange(firsts, spans), keys),
    )


def _is_plainly_causal(metadata: BucketedMetadata, members: list[int]) -> bool:
    """Whether the kernel's own causality serves, which skips half the work."""
    spec = metadata.spec
    if (
        not (spec.is_causal and can_fuse(spec))
        or spec.window
        or metadata.device_kv_lens is not None
    ):
        return False
    return bool((metadata.kv_lens == metadata.query_lens)[members].all())

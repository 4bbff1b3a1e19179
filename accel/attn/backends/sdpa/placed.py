"""Rules that depend on where each query and key stands: chunks, spans, trees, ALiBi and sparsity.

A chunk of queries takes a range of keys, its visible blocks, or its top-k keys. Each way gives the
positions of the keys that it took, and one function turns those into the mask.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from accel.attn.backends.sdpa.tile import FusedKernel, attend_tile
from accel.attn.inputs import AttentionInputs
from accel.attn.mask import Visibility, restrict
from accel.attn.metadata import AttentionMetadata
from accel.attn.results import empty_result
from accel.attn.spec import AttentionSpec
from accel.utils.index import Ints, cdiv
from accel.utils.tensors import Result, accumulator_dtype, to_device

TILE_ELEMENTS = 2**22  # scores, mask entries or gathered numbers held at once
MIN_ROWS, MAX_ROWS = 16, 256
# Many queries that each pick a good part of the keys do better with one product and a mask.
MASKED_TOP_K_QUERIES, MASKED_TOP_K_RATIO = 128, 8
# Takes some queries and their keys' positions, `[batch, queries, k]`. Gives new keys and values.
Gather = Callable[[slice, torch.Tensor], tuple[torch.Tensor, torch.Tensor | None]]


@dataclass(frozen=True)
class Placement:
    """Where a dense batch's queries stand, counted from the first of the keys beside them.

    Tensors are `[batch, queries]`, or broadcast to that.
    """

    positions: torch.Tensor
    first_keys: torch.Tensor
    end_keys: torch.Tensor
    bounds: tuple[Ints, Ints] | None  # [queries]: the two ends over the batch, if the host knows
    tree_starts: torch.Tensor | None = None  # the key in a tree mask's first column
    gather: Gather | None = None  # for top-k keys that lie in a cache

    @classmethod
    def of_dense(cls, spec: AttentionSpec, queries: int, keys: int, device: torch.device) -> Self:
        visibility, positions = Visibility.of(spec), np.arange(keys - queries, keys)
        bounds = visibility.key_range(positions, keys)
        differs_by_row = visibility.hides_earlier(keys) or visibility.hides_later(queries)
        first, end = (to_device(x if differs_by_row else x[:1], device)[None] for x in bounds)
        return cls(to_device(positions, device)[None], first, end, bounds)

    @classmethod
    def of_rows(cls, metadata: AttentionMetadata, rows: Ints, offsets: Ints) -> Self:
        """Of a step's query `rows`, `[batch, queries]`. Keys start at `offsets`."""
        index, offset = (to_device(x, metadata.device) for x in (rows, offsets[:, None]))
        positions, first, end = (
            x[index] - offset for x in (metadata.positions, *metadata.key_ranges)
        )
        bounds = tree_starts = None
        if metadata.device_kv_lens is None:
            firsts, ends = (x[rows] - offsets[:, None] for x in metadata.key_ranges_cpu)
            bounds = firsts.min(0), ends.max(0)
        if metadata.spec.has_mask:
            in_sequence = rows - metadata.cu_seqlens_q[metadata.query_sequences[rows]]
            tree_starts = positions - to_device(in_sequence, metadata.device)
        return cls(positions, first, end, bounds, tree_starts)


def needs_placement(spec: AttentionSpec, inputs: AttentionInputs) -> bool:
    return not (
        spec.chunk is None
        and inputs.alibi_slopes is None
        and inputs.key_indices is None
        and inputs.block_mask is None
    )


class PlacedAttention:
    """One dense call, `chunk_rows` queries at a time. A tree mask is `[batch, queries, width]`."""

    def __init__(
        self,
        spec: AttentionSpec,
        fused: FusedKernel | None,
        needs_lse: bool,
        inputs: AttentionInputs,
        placement: Placement,
    ) -> None:
        self._spec, self._inputs, self._placement = spec, inputs, placement
        self._fused, self._needs_lse = fused, needs_lse
        (batch, queries, heads, size), keys = inputs.q.shape, inputs.k.shape[1]
        indices, block_mask = inputs.key_indices, inputs.block_mask
        if indices is not None and (
            placement.gather
            or queries < MASKED_TOP_K_QUERIES
            or keys > indices.shape[2] * MASKED_TOP_K_RATIO
        ):
            per_key = heads + spec.num_kv_heads * (size + spec.value_head_size)
            self._attend = self._over_top_k
            rows = max(TILE_ELEMENTS // (batch * max(indices.shape[2], 1) * per_key), 1)
        elif block_mask is not None and block_mask.is_cpu:  # a device's could not be counted
            self._attend, rows = self._over_blocks, MAX_ROWS
        else:
            masks = (x for x in (inputs.mask, block_mask) if x is not None and x.ndim == 4)
            is_per_head = not fused or inputs.alibi_slopes is not None
            planes = batch * (heads if is_per_head else max((x.shape[1] for x in masks), default=1))
            reach = min(keys, 2 * (spec.window or keys) + MAX_ROWS, (spec.chunk or keys) + MAX_ROWS)
            self._attend = self._over_range
            rows = min(max(TILE_ELEMENTS // (planes * reach), MIN_ROWS), MAX_ROWS)
        if block_mask is not None and spec.sparse_block:  # so that a chunk lies in one block
            rows = min(1 << rows.bit_length() - 1, spec.sparse_block)
        self.chunk_rows = rows

    def attend(self, first: int, end: int) -> Result:
        inputs, bounds = self._inputs, self._placement.bounds
        keys = range(inputs.k.shape[1])
        if bounds is not None:
            keys = range(int(bounds[0][first:end].min()), int(bounds[1][first:end].max()))
        result = self._attend(slice(first, end), keys) if keys or self._placement.gather else None
        others = inputs.k, inputs.v, inputs.mask, inputs.alibi_slopes
        return result or empty_result(self._spec, inputs.q[:, first:end], None, *others)

    def _over_range(self, rows: slice, keys: range) -> Result | None:
        inputs = self._inputs
        positions = torch.arange(keys.start, keys.stop, device=inputs.q.device).view(1, 1, 1, -1)
        k, v = (x[:, keys.start : keys.stop] for x in (inputs.k, inputs.v))
        return self._tile(inputs.q[:, rows], k, v, self._mask(rows, positions, self._picked(rows)))

    def _over_blocks(self, rows: slice, keys: range) -> Result | None:
        """Each KV head takes the blocks that any of its query heads sees."""
        spec, inputs, size = self._spec, self._inputs, self._spec.sparse_block or 1
        blocks = torch.arange(keys.start // size, cdiv(keys.stop, size), device="cpu")
        seen = _take(self._block_row(rows), blocks.view(1, 1, 1, -1))[:, :, 0]
        if seen.shape[1] > 1:
            seen = seen.unflatten(1, (spec.num_kv_heads, -1)).any(2)
        count = int(seen.sum(-1).max())
        if count in (0, len(blocks)):
            return self._over_range(rows, keys) if count else None
        is_seen, order = (x[..., :count] for x in seen.sort(dim=-1, descending=True, stable=True))
        starts = blocks[torch.where(is_seen, order, order[..., :1])] * size
        positions = (starts[..., None] + torch.arange(size, device="cpu")).flatten(2)
        batch, length, kv_heads, _ = inputs.k.shape
        place = (
            torch.arange(batch, device="cpu").view(-1, 1, 1),
            positions.clamp(max=length - 1),
            torch.arange(kv_heads, device="cpu").view(1, -1, 1),
        )
        k, v = (x[place].transpose(1, 2) for x in (inputs.k, inputs.v))
        positions = torch.where(is_seen.repeat_interleave(size, -1), positions, -1)
        if positions.shape[1] > 1:
            positions = positions.repeat_interleave(spec.group_size, 1)
        mask = self._mask(rows, positions[:, :, None], self._picked(rows))
        return self._tile(inputs.q[:, rows], k, v, mask)

    def _over_top_k(self, rows: slice, keys: range) -> Result | None:
        """Each query becomes a sequence of its own, over the keys that it picked."""
        inputs, placement = self._inputs, self._placement
        assert inputs.key_indices is not None
        positions = inputs.key_indices[:, rows].long()
        if not positions.shape[2]:
            return None
        is_unread = ~self._in_range(rows, positions[:, None])[:, 0]
        k, v = (placement.gather or self._gather)(rows, positions.masked_fill(is_unread, 0))
        for tensor in (k, v):  # the slots that stand in for unread keys may hold anything
            if tensor is not None:
                tensor.masked_fill_(is_unread[..., None, None], 0)
        v = k[..., : self._spec.value_head_size] if v is None else v
        q, mask = inputs.q[:, rows], self._mask(rows, positions[:, None], None)
        mask = mask.transpose(1, 2).flatten(0, 1)[:, :, None]
        out, lse = self._tile(q.flatten(0, 1)[:, None], k.flatten(0, 1), v.flatten(0, 1), mask)
        return out.reshape(*q.shape[:3], -1), None if lse is None else lse.reshape(q.shape[:3])

    def _gather(self, rows: slice, keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        place = torch.arange(len(keys), device=keys.device).view(-1, 1, 1), keys
        return self._inputs.k[place], None if self._spec.latent else self._inputs.v[place]

    def _tile(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor
    ) -> Result:
        return attend_tile(self._spec, self._fused, self._needs_lse, q, k, v, mask)

    def _mask(self, rows: slice, keys: torch.Tensor, picked: torch.Tensor | None) -> torch.Tensor:
        """For keys at these positions, which broadcast to `[batch, heads, queries, keys]`."""
        spec, inputs, placement = self._spec, self._inputs, self._placement
        visible, mask = self._in_range(rows, keys), inputs.mask
        if picked is not None:
            visible = visible & _take(picked, keys)
        if inputs.block_mask is not None and spec.sparse_block:
            visible = visible & _take(self._block_row(rows), keys // spec.sparse_block)
        if mask is not None and placement.tree_starts is not None:
            columns = keys - _column(placement.tree_starts, rows)
            mask = (columns < 0) | _take(mask[:, None, rows], columns)
        elif mask is not None:
            mask = _take(mask[:, :, rows] if mask.shape[2] > 1 else mask, keys)
        mask = restrict(mask, visible)
        if inputs.alibi_slopes is None:
            return mask
        exact = accumulator_dtype(spec.dtype)
        distances = (_column(placement.positions, rows) - keys).abs().to(exact)
        bias = distances * -inputs.alibi_slopes.to(exact).view(1, -1, 1, 1)
        return restrict(bias, mask) if mask.dtype is torch.bool else bias + mask

    def _in_range(self, rows: slice, keys: torch.Tensor) -> torch.Tensor:
        first, end = self._placement.first_keys, self._placement.end_keys
        return (keys >= _column(first, rows)) & (keys < _column(end, rows))

    def _picked(self, rows: slice) -> torch.Tensor | None:
        """`key_indices` as a mask over all keys."""
        if self._inputs.key_indices is None:
            return None
        indices, keys = self._inputs.key_indices[:, None, rows].long(), self._inputs.k.shape[1]
        picked = indices.new_zeros(*indices.shape[:3], keys + 2, dtype=torch.bool)
        return picked.scatter_(3, indices.clamp(-1, keys) + 1, True)[..., 1:-1]

    def _block_row(self, rows: slice) -> torch.Tensor:
        mask, size = self._inputs.block_mask, self._spec.sparse_block
        assert mask is not None and size
        return mask.narrow(2, rows.start // size if mask.shape[2] > 1 else 0, 1)


def _column(values: torch.Tensor, rows: slice) -> torch.Tensor:
    """A value for each query, to broadcast against a mask."""
    return (values[:, rows] if values.shape[1] > 1 else values)[:, None, :, None]


def _take(mask: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """The other axes broadcast. A column outside the mask gives the nearest one inside."""
    return mask.take_along_dim(columns.clamp(0, mask.shape[3] - 1), 3)

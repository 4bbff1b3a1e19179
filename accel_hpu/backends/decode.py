"""Decode over one flat list of cache blocks, whose shape depends on no sequence's length.

Each block is attended on its own, as in split-KV, and a sequence's blocks are then combined.
"""

import math
from typing import NamedTuple

import numpy as np
import torch

from accel import AttentionSpec
from accel.plugin import (
    AttentionInputs,
    Result,
    add_sinks,
    ragged_arange,
    to_bias,
    to_device,
)
from accel_hpu.backends.bias import MASKED, add_alibi, joined
from accel_hpu.backends.fused import Partial, can_fuse, fused_partial
from accel_hpu.backends.metadata import BucketedMetadata, padded
from accel_hpu.backends.planner import Pass
from accel_hpu.device.graphs import Compiled, plain_mode

GATHER_BYTES = 2**28  # of keys and values at once. It bounds the scratch memory of a long list.


class BlockList(NamedTuple):
    """Each field has an entry for each block. The last three count from the block's first key."""

    blocks: torch.Tensor
    queries: torch.Tensor  # the place in the batch of the query that reads the block
    first: torch.Tensor
    end: torch.Tensor
    position: torch.Tensor


class Store(NamedTuple):
    rows: torch.Tensor  # [blocks, block_size, kv_heads, size]
    scale: torch.Tensor | None

    def read(self, blocks: torch.Tensor, visible: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """`[blocks, kv_heads, block_size, size]`. Masked rows may hold NaN, so they are cleared."""
        rows = self.rows.index_select(0, blocks.clamp(0, len(self.rows) - 1))
        return torch.where(visible[:, :, None, None], rows.to(dtype), 0).transpose(1, 2)

    def scaled(self, heads: torch.Tensor) -> torch.Tensor:
        """`[batch, kv_heads, group, size]` times the scale, which spares scaling every key."""
        return heads if self.scale is None else heads.float() * self.scale.view(-1, 1, 1)


class Layer(NamedTuple):
    """One layer's tensors. An optional one is there whenever the spec declares it."""

    q: torch.Tensor
    keys: Store
    values: Store | None  # `None` if latent
    sinks: torch.Tensor | None
    alibi_slopes: torch.Tensor | None
    sees_itself: torch.Tensor | None  # all that a tree's mask says of a single query


class DecodePass:
    """`rows`, `[batch]`, gives the step's query in each place, and -1 for padding."""

    @plain_mode()
    def __init__(self, metadata: BucketedMetadata, planned: Pass, graph: Compiled) -> None:
        bucket, members = planned.bucket, np.array(planned.members)
        self._spec, self._graph, device = metadata.spec, graph, metadata.device
        self.rows = padded(metadata.cu_seqlens_q[members], bucket.batch, -1)
        self._rows = to_device(self.rows.clip(min=0), device)

        firsts = metadata.first_blocks[members]
        counts = metadata.end_blocks[members] - firsts
        # A padding block has the place -1. It goes to the first query, with no key visible.
        places = padded(np.arange(len(members)).repeat(counts), bucket.context, -1)
        columns = padded(ragged_arange(firsts, counts), bucket.context)
        sequences, rows = (np.where(places < 0, -1, x[places]) for x in (members, self.rows))
        self._list = BlockList(
            metadata.padded_block_ids(sequences, columns),
            to_device(places.clip(min=0), device),
            *metadata.key_bounds(rows, -columns * metadata.block_size),
        )

    @plain_mode()
    def attend(self, inputs: AttentionInputs) -> Result:
        """The graph is given copies of the caller's tensors, so that one graph serves all calls."""
        spec, cache, q = self._spec, inputs.cache, inputs.q
        assert cache is not None

        def per_head(given: torch.Tensor | None, default: float) -> torch.Tensor:
            filled = torch.full((spec.num_heads,), default, dtype=torch.float32, device=q.device)
            return filled if given is None else filled.copy_(given)

        sees_itself = None
        if inputs.mask is not None:
            sees_itself = inputs.mask[:, 0].index_select(0, self._rows)
        elif spec.has_mask:
            sees_itself = torch.ones_like(self._rows, dtype=torch.bool)
        layer = Layer(
            q.index_select(0, self._rows).contiguous(),
            Store(cache.key, cache.key_scale),
            None if spec.latent else Store(cache.value, cache.value_scale),
            per_head(inputs.sinks, -math.inf) if spec.has_sinks else None,
            per_head(inputs.alibi_slopes, 0) if spec.has_alibi else None,
            sees_itself,
        )
        result: Result = self._graph(spec, layer, self._list)
        return result


def decode(spec: AttentionSpec, layer: Layer, listed: BlockList) -> Result:
    """All of a decode's arithmetic, which is compiled into one graph for each bucket."""
    token_bytes = spec.num_kv_heads * (spec.head_size + spec.value_head_size) * spec.dtype.itemsize
    at_once = max(1, GATHER_BYTES // (token_bytes * layer.keys.rows.shape[1]))
    q = layer.keys.scaled(layer.q.view(-1, spec.num_kv_heads, spec.group_size, spec.head_size))
    layer = layer._replace(q=q.to(spec.dtype))
    parts = [
        _attend_blocks(spec, layer, BlockList(*[x[first : first + at_once] for x in listed]))
        for first in range(0, len(listed.blocks), at_once)
    ]
    per_block = Partial(*[joined(list(field)) for field in zip(*parts, strict=True)])
    out, lse = _combine(per_block, listed.queries, len(layer.q))
    out = (layer.keys if layer.values is None else layer.values).scaled(out).flatten(1, 2)
    if layer.sinks is not None:
        out, lse = add_sinks(out, lse, layer.sinks)
    return out.to(spec.dtype), lse if spec.return_lse else None


def _attend_blocks(spec: AttentionSpec, layer: Layer, listed: BlockList) -> Partial:
    """The kernel's batch is the blocks, and its queries are the heads that share a KV head."""
    columns = torch.arange(layer.keys.rows.shape[1], device=layer.q.device)
    visible = (columns >= listed.first[:, None]) & (columns < listed.end[:, None])
    distances = listed.position[:, None] - columns
    if layer.sees_itself is not None:
        visible = visible & ((distances != 0) | layer.sees_itself[listed.queries, None])
    bias = to_bias(visible[:, None, None], spec.dtype, floor=MASKED)
    if layer.alibi_slopes is not None:
        bias = add_alibi(
            bias, layer.alibi_slopes.view(spec.num_kv_heads, -1, 1), distances[:, None, None]
        )

    q = layer.q.index_select(0, listed.queries)
    k = layer.keys.read(listed.blocks, visible, spec.dtype)
    if layer.values is None:
        v = k[..., : spec.value_head_size]
    else:
        v = layer.values.read(listed.blocks, visible, spec.dtype)
    if can_fuse(spec):
        part = fused_partial(q, k, v, bias.values.to(spec.dtype), spec.scale)
    else:
        part = _unfused_partial(spec, q, k, v, bias.values)
    row_max = part.row_max if bias.shift is None else part.row_max + bias.shift
    return Partial(
        part.out.masked_fill(bias.is_fully_masked, 0),
        row_max.masked_fill(bias.is_fully_masked, MASKED),
        part.row_sum.masked_fill(bias.is_fully_masked, 0),
    )


def _unfused_partial(
    spec: AttentionSpec, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor
) -> Partial:
    scores = (q.float() * spec.scale) @ k.float().mT
    if spec.softcap is not None:
        scores = torch.tanh(scores / spec.softcap) * spec.softcap
    scores = scores + bias
    row_max = scores.amax(-1, keepdim=True)
    weights = (scores - row_max).exp()
    row_sum = weights.sum(-1, keepdim=True)
    return Partial((weights / row_sum) @ v.float(), row_max, row_sum)


def _combine(
    per_block: Partial, queries: torch.Tensor, batch: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each query's output, `[batch, kv_heads, group, size]`, and log-sum-exp, in float32."""

    # Scattered, not multiplied by a one-hot matrix, which would spread one sequence's NaN.
    def per_query(values: torch.Tensor, how: str, start: float) -> torch.Tensor:
        index = queries.view(-1, 1, 1, 1).expand_as(values)
        initial = values.new_full((batch, *values.shape[1:]), start)
        return initial.scatter_reduce(0, index, values, how)

    row_max = per_query(per_block.row_max, "amax", MASKED)
    weights = per_block.row_sum * (per_block.row_max - row_max.index_select(0, queries)).exp()
    row_sum = per_query(weights, "sum", 0)
    out = per_query(per_block.out * weights, "sum", 0) / torch.where(row_sum == 0, 1, row_sum)
    return out, (row_max + row_sum.log()).flatten(1)

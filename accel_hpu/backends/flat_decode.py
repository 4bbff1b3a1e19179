"""Decode over one flat list of cache blocks, whose shape depends on no sequence's length."""

import numpy as np
import torch
from accel.attn.tensors import Result, upload

from accel.attn.tables import ranges
from accel_hpu.backends.fused import full_precision, joined
from accel_hpu.backends.visibility import MASKED, key_range, within
from accel_hpu.passes import BucketedStep, Pass, padded

KEYS_AT_ONCE = 2**14  # bounds the scratch memory, however long the list


class DecodePass:
    """`rows`, `[batch, 1]`, gives the step's query in each place, and -1 for padding."""

    def __init__(self, step: BucketedStep, planned: Pass) -> None:
        bucket, members = planned.bucket, np.array(planned.members)
        self._spec, size, device = step.spec, step.block_size, step.device
        self.rows = padded(step.query_starts[members], bucket.batch, -1)[:, None]

        firsts = step.first_blocks[members]
        counts = step.end_blocks[members] - firsts
        owners = padded(members.repeat(counts), bucket.context, -1)
        columns = padded(ranges(firsts, counts), bucket.context)
        self._blocks = step.blocks_at(owners, columns)
        # A padding block goes to the first query, with no key visible.
        self._queries = upload(padded(np.arange(len(members)).repeat(counts), len(owners)), device)
        lengths, starts = step.per_sequence_keys(owners), upload(columns * size, device)
        first, end = key_range(step.spec, lengths - 1, lengths)
        self._visible = within(first - starts, end - starts, size)
        self._at_once = max(1, KEYS_AT_ONCE // size)

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Result:
        """`q` is `[batch, 1, heads, size]`. `k` and `v` are a cache's."""
        spec = self._spec
        q = q[:, 0].float().unflatten(1, (spec.num_kv_heads, spec.group_size)) * spec.scale
        lists = (self._blocks.clamp(0, len(k) - 1), self._queries, self._visible)
        with full_precision(q.device):
            parts = [
                self._per_block(q, k, v, *chunk)
                for chunk in zip(*(each.split(self._at_once) for each in lists), strict=True)
            ]
        tops, sums, weighted = (joined(list(each)) for each in zip(*parts, strict=True))

        # Scattered, not multiplied by a one-hot matrix, which would spread one sequence's NaN.
        def per_query(values: torch.Tensor, how: str, start: float) -> torch.Tensor:
            index = self._queries.view(-1, 1, 1, 1).expand_as(values)
            return q.new_full((len(q), *values.shape[1:]), start).scatter_reduce(
                0, index, values, how
            )

        top = per_query(tops, "amax", MASKED)
        rescale = (tops - top.index_select(0, self._queries)).exp()
        total = per_query(sums * rescale, "sum", 0)  # at least 1 if any key is visible
        out = per_query(weighted * rescale, "sum", 0) / total.clamp(min=1)
        return out.flatten(1, 2)[:, None].to(spec.dtype), (top + total.log()).flatten(1)[:, None]

    def _per_block(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        blocks: torch.Tensor,
        queries: torch.Tensor,
        visible: torch.Tensor,
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Each block's largest score, its sum of weights and its weighted values."""
        hidden, softcap = ~visible, self._spec.softcap
        keys = k.index_select(0, blocks).float().permute(0, 2, 3, 1)
        scores = q.index_select(0, queries) @ keys  # [blocks, kv_heads, group, block_size]
        if softcap is not None:
            scores = torch.tanh(scores / softcap) * softcap
        scores = scores.masked_fill(hidden[:, None, None], MASKED)
        top = scores.amax(-1, keepdim=True)
        weights = (scores - top).exp().masked_fill(hidden[:, None, None], 0)
        values = v.index_select(0, blocks).float().masked_fill_(hidden[..., None, None], 0)
        return top, weights.sum(-1, keepdim=True), weights @ values.transpose(1, 2)

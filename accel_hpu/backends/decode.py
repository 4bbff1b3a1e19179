"""Decode over one flat list of cache blocks, whose shape depends on no sequence's length."""

import numpy as np
import torch

from accel.plugin import Result, ragged_arange, to_device
from accel_hpu.backends.fused import MASKED, joined
from accel_hpu.backends.metadata import BucketedMetadata, padded
from accel_hpu.backends.planner import Pass

KEYS_AT_ONCE = 2**14  # bounds the scratch memory, however long the list


class DecodePass:
    """`rows`, `[batch, 1]`, gives the step's query in each place, and -1 for padding."""

    def __init__(self, metadata: BucketedMetadata, planned: Pass) -> None:
        bucket, members = planned.bucket, np.array(planned.members)
        self._spec, size, device = metadata.spec, metadata.block_size, metadata.device
        self.rows = padded(metadata.cu_seqlens_q[members], bucket.batch, -1)[:, None]

        firsts = metadata.first_blocks[members]
        counts = metadata.end_blocks[members] - firsts
        owners = padded(members.repeat(counts), bucket.context, -1)
        columns = padded(ragged_arange(firsts, counts), bucket.context)
        self._blocks = metadata.padded_block_ids(owners, columns)
        # A padding block goes to the first query, with no key visible.
        self._queries = to_device(
            padded(np.arange(len(members)).repeat(counts), len(owners)), device
        )
        lengths = metadata.kv_lens_of(owners)[:, None]
        keys = to_device(columns[:, None] * size + np.arange(size), device)
        self._visible = metadata.visibility.mask(lengths - 1, keys, lengths)
        self._at_once = max(1, KEYS_AT_ONCE // size)

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Result:
        """`q` is `[batch, 1, heads, size]`. `k` and `v` are a cache's."""
        spec = self._spec
        q = q[:, 0].float().unflatten(1, (spec.num_kv_heads, spec.group_size)) * spec.scale
        lists = (self._blocks.clamp(0, len(k) - 1), self._queries, self._visible)
        parts = [
            self._per_block(q, k, v, *chunk)
            for chunk in zip(*(each.split(self._at_once) for each in lists), strict=True)
        ]
        maxima, sums, weighted = (joined(list(each)) for each in zip(*parts, strict=True))

        # Scattered, not multiplied by a one-hot matrix, which would spread one sequence's NaN.
        def per_query(values: torch.Tensor, how: str, start: float) -> torch.Tensor:
            index = self._queries.view(-1, 1, 1, 1).expand_as(values)
            return q.new_full((len(q), *values.shape[1:]), start).scatter_reduce(
                0, index, values, how
            )

        top = per_query(maxima, "amax", MASKED)
        rescale = (maxima - top.index_select(0, self._queries)).exp()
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
        masked, softcap = ~visible, self._spec.softcap
        keys = k.index_select(0, blocks).float().permute(0, 2, 3, 1)
        scores = q.index_select(0, queries) @ keys  # [blocks, kv_heads, group, block_size]
        if softcap is not None:
            scores = torch.tanh(scores / softcap) * softcap
        scores = scores.masked_fill(masked[:, None, None], MASKED)
        top = scores.amax(-1, keepdim=True)
        weights = (scores - top).exp().masked_fill(masked[:, None, None], 0)
        values = v.index_select(0, blocks).float().masked_fill_(masked[..., None, None], 0)
        return top, weights.sum(-1, keepdim=True), weights @ values.transpose(1, 2)

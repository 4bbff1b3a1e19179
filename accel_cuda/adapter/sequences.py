"""A step's lengths and blocks, in the forms that variable-length kernels take."""

from typing import NamedTuple

import numpy as np
import torch
from accel.attn.step import Step
from accel.attn.tensors import upload

from accel.attn.batch import MAX_TOKENS
from accel.attn.spec import AttentionSpec, Layout
from accel.attn.tables import Ints, offsets, ranges


class Sequences(NamedTuple):
    """If paged, `block_ids` holds each sequence's blocks, end to end."""

    query_lens: Ints
    kv_lens: Ints
    block_size: int = 1
    block_ids: Ints | None = None

    @classmethod
    def alike(cls, count: int, queries: int, keys: int) -> "Sequences":
        return cls(np.full(count, queries), np.full(count, keys))

    @classmethod
    def of(cls, step: Step) -> "Sequences":
        """Without the blocks that are never read, which may be -1."""
        if step.spec.layout is not Layout.PAGED:
            return cls(step.query_lens, step.kv_lens)
        size, is_read = step.block_size, step.query_lens > 0
        # Queries are aligned at the end, so the window's place survives cutting off the start.
        kv_lens = (step.kv_lens - step.first_blocks * size) * is_read
        entries = ranges(step.tables.starts + step.first_blocks, -(-kv_lens // size))
        return cls(step.query_lens, kv_lens, size, np.asarray(step.tables.ids)[entries])

    @property
    def block_counts(self) -> Ints:
        return -(-self.kv_lens // self.block_size)

    def padded_table(self) -> Ints:
        """Padding repeats a sequence's last block, as some kernels read ahead."""
        assert self.block_ids is not None
        counts = self.block_counts
        columns = np.minimum(np.arange(counts.max()), counts[:, None] - 1)
        return self.block_ids[offsets(counts)[:-1, None] + columns]


def window_reach(spec: AttentionSpec) -> int:
    """Keys before a query's own that it sees; -1 for all."""
    return min(spec.window or 0, MAX_TOKENS) - 1


def int32(values: Ints, device: torch.device) -> torch.Tensor:
    return upload(values.astype(np.int32), device)

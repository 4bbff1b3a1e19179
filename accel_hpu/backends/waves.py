"""Which sequences must run first, because others read blocks that they write in the same step."""

import numpy as np
import torch

from accel.plugin import AttentionMetadata, Layout, ragged_arange

MAX_WAVES = 16


def waves(metadata: AttentionMetadata) -> tuple[list[list[int]], list[int]]:
    """Gives the waves in running order, then the sequences left over, which must run together.

    No sequence of a wave reads a block that another one of it writes.
    """
    everyone = np.arange(len(metadata.query_lens))
    if (
        metadata.spec.layout is not Layout.PAGED
        or isinstance(metadata.tables.ids, torch.Tensor)
        or (
            metadata.new_kv_lens == metadata.kv_lens
        ).all()  # all write what they read, so none is shared
    ):
        return [everyone.tolist()], []
    counts = metadata.end_blocks - metadata.first_blocks
    owners, columns = everyone.repeat(counts), ragged_arange(metadata.first_blocks, counts)
    _, blocks = np.unique(metadata.block_ids_cpu(owners, columns), return_inverse=True)
    first_new = (metadata.kv_lens - metadata.new_kv_lens) // metadata.block_size
    is_written = (metadata.new_kv_lens[owners] > 0) & (columns >= first_new[owners])

    ready: list[list[int]] = []
    is_waiting = np.ones(len(everyone), bool)
    while is_waiting.any() and len(ready) < MAX_WAVES:
        is_pending = is_written & is_waiting[owners]
        other_writers = np.bincount(blocks, is_pending)[blocks] - is_pending
        is_free = is_waiting & (np.bincount(owners, other_writers, len(everyone)) == 0)
        if not is_free.any():
            break
        ready.append(everyone[is_free].tolist())
        is_waiting &= ~is_free
    return ready, everyone[is_waiting].tolist()

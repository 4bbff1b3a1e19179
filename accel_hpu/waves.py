"""Which sequences must run first, because others read blocks that they write in the same step."""

import numpy as np
import torch
from accel.attn.step import Step

from accel.attn.spec import Layout
from accel.attn.tables import ranges

MAX_WAVES = 16


def waves(step: Step) -> tuple[list[list[int]], list[int]]:
    """Sets that may each be cut freely, in running order; then the rest, which must run as one."""
    everyone = np.arange(len(step.query_lens))
    if (
        step.spec.layout is not Layout.PAGED
        or isinstance(step.tables.ids, torch.Tensor)
        or (step.new_kv_lens == step.kv_lens).all()  # all write what they read, so none is shared
    ):
        return [everyone.tolist()], []
    counts = step.end_blocks - step.first_blocks
    owners, columns = everyone.repeat(counts), ranges(step.first_blocks, counts)
    _, blocks = np.unique(
        step.tables.ids[step.tables.starts[owners] + columns], return_inverse=True
    )
    first_new = (step.kv_lens - step.new_kv_lens) // step.block_size
    is_written = (step.new_kv_lens[owners] > 0) & (columns >= first_new[owners])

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

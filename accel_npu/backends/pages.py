"""Any step's keys as blocks of the one size that all of the vendor's documents allow."""

from functools import cached_property

import numpy as np
import torch
from accel.attn.step import Step

from accel.attn.spec import Layout
from accel.attn.tables import Ints, offsets, ranges
from accel_npu.backends.segments import Segments

BLOCK_SIZE = 128


def blocks_for(keys: Ints) -> Ints:
    return -(-keys // BLOCK_SIZE)


def as_blocks(store: torch.Tensor) -> torch.Tensor:
    """A view. A cache's larger block is several of these in a row."""
    return store.view(-1, BLOCK_SIZE, *store.shape[-2:])


class Pages:
    """Where a step's keys lie: in its cache or, if packed, in the blocks that `sources` fills."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def segments(self) -> Segments:
        """Without the blocks behind the window, which the runtime may have freed."""
        step = self._step
        return Segments.of(step).without_keys_before(step.first_keys // BLOCK_SIZE * BLOCK_SIZE)

    def table(self, segments: Segments, width: int | None = None) -> Ints:
        """`[segments, width]`, int32. The device checks no id, so the padding is block 0."""
        step, counts = self._step, blocks_for(segments.kv_lens)
        owners = segments.sequences.repeat(counts)
        columns = ranges(segments.first_keys // BLOCK_SIZE, counts)
        if step.spec.layout is Layout.PAGED:
            parts = step.block_size // BLOCK_SIZE
            blocks = np.asarray(step.tables.ids)[step.tables.starts[owners] + columns // parts]
            ids = blocks * parts + columns % parts
        else:
            ids = offsets(blocks_for(step.kv_lens))[owners] + columns
        table = np.zeros((len(segments), width or counts.max()), np.int32)
        table[np.arange(table.shape[1]) < counts[:, None]] = ids
        return table

    @cached_property
    def sources(self) -> Ints:
        """The packed key row for each slot. A last block's tail repeats its last key."""
        kv_lens = self._step.kv_lens
        starts, slots = offsets(kv_lens), blocks_for(kv_lens) * BLOCK_SIZE
        return np.minimum(ranges(starts[:-1], slots), (starts[1:] - 1).repeat(slots))

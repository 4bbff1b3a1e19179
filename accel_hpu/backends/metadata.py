"""A step padded to its buckets."""

from functools import cached_property
from typing import Any

import numpy as np
import torch

from accel.plugin import AttentionMetadata, Ints, Layout, cdiv, ragged_arange, to_device
from accel_hpu.backends.planner import Planner


class BucketedMetadata(AttentionMetadata):
    """Its indices are padded on the host, as on the device each length would be a new shape."""

    def __init__(self, planner: Planner, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.planner, self.passes = planner, planner.passes(self)
        if self.capacity is None:
            self.num_tokens = self._query_rows()
            self.num_kv_tokens = self._key_rows()

    @property
    def is_decode(self) -> bool:
        return bool(self.passes) and all(each.bucket.is_decode for each in self.passes)

    @property
    def is_one_pass_in_order(self) -> bool:
        """Whether one pass holds the step's rows, padding included, each in its own place."""
        if len(self.passes) != 1:
            return False
        bucket = self.passes[0].bucket
        return bucket.tokens == self.num_tokens and (bucket.is_decode or bucket.batch == 1)

    @cached_property
    def positions(self) -> torch.Tensor:
        if self.device_kv_lens is not None:
            return super().positions
        positions = ragged_arange(self.kv_lens - self.query_lens, self.query_lens)
        return to_device(padded(positions, self.num_tokens), self.device)

    @cached_property
    def slot_mapping(self) -> torch.Tensor:
        if self.has_device_values:
            return super().slot_mapping
        is_paged = self.spec.layout is Layout.PAGED
        slots = self.slot_mapping_cpu if is_paged else np.zeros(0, np.int64)
        return to_device(padded(slots, self.num_kv_tokens, -1), self.device)

    def last_token_indices(self) -> torch.Tensor:
        if self.capacity is not None:
            length = self.capacity.sequences
        else:
            unit = self.num_tokens if self.is_decode else self.planner.settings.max_prompts
            length = cdiv(len(self.query_lens) or 1, unit) * unit
        last = np.where(self.query_lens, self.cu_seqlens_q[1:] - 1, -1)
        return to_device(padded(last, length, -1), self.device)

    def key_bounds(self, rows: Ints, offsets: Ints) -> list[torch.Tensor]:
        """The first key, the end and the position of these queries, each plus its offset.

        A row of -1 is padding, which sees no key.
        """
        if self.device_kv_lens is None:
            positions = ragged_arange(self.kv_lens - self.query_lens, self.query_lens)
            bounds = (np.append(each, 0)[rows] for each in (*self.key_ranges_cpu, positions))
            return [to_device(each + offsets, self.device) for each in bounds]
        index, moved = to_device(rows, self.device), to_device(offsets, self.device)
        on_device = *self.key_ranges, self.positions[: self.total_queries]
        return [torch.nn.functional.pad(each, (0, 1))[index] + moved for each in on_device]

    def padded_block_ids(self, sequences: Ints, columns: Ints) -> torch.Tensor:
        """`block_ids` in int64. Padding, whose sequence is -1, repeats the first real entry."""
        is_real = sequences >= 0
        if not is_real.any():
            return to_device(np.zeros_like(columns), self.device)
        entries = (np.where(is_real, x, x[is_real][0]) for x in (sequences, columns))
        return self.block_ids(*entries).long()

    def _query_rows(self) -> int:
        if len(self.passes) <= 1:
            return sum(each.bucket.tokens for each in self.passes)
        if self.is_decode:
            return self.planner.decode.round_up(self.total_queries, 1).tokens
        return self.planner.prefill.round_up(1, self.total_queries).tokens

    def _key_rows(self) -> int:
        keys, spec = self.total_new_keys, self.spec
        has_own_keys = spec.is_cross or bool((self.kv_lens > self.query_lens).any())
        if spec.layout is Layout.PACKED and has_own_keys and len(self.passes) == 1:
            bucket = self.passes[0].bucket
            if keys <= (rows := bucket.keys(self.block_size)):
                return rows
        if keys <= self.num_tokens and not spec.is_cross:
            return self.num_tokens
        return max(self.planner.key_rows(keys)) if keys else 0


def padded(values: Ints, length: int, filler: int = 0) -> Ints:
    result = np.full(length, filler, np.int64)
    result[: len(values)] = values
    return result

"""A step cut into passes, each of one compiled shape."""

import logging
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from accel.attn.step import Step
from accel.attn.tensors import upload

from accel.attn.spec import Layout
from accel.attn.tables import Ints, ranges
from accel_hpu.bucketing import Bucket, Buckets, Prompt, Settings, pack_prompts
from accel_hpu.bucketing.packing import group_decodes, needed_shape
from accel_hpu.bucketing.ranges import ceil_div, doubling
from accel_hpu.waves import waves

logger = logging.getLogger("accel")


class Pass(NamedTuple):
    bucket: Bucket
    members: list[int]  # indices of the step's sequences


class Planner:
    """Host arithmetic only."""

    def __init__(self, settings: Settings, prefill: Buckets, decode: Buckets) -> None:
        self.settings, self.prefill, self.decode = settings, prefill, decode
        self._announced: set[Bucket] = set()

    def split(self, step: Step) -> list[list[int]]:
        """In an order in which every block is written before another group reads it."""
        ready, tangled = waves(step)
        groups = [each.members for wave in ready for each in self._cut(step, wave)]
        return [*groups, tangled] if tangled else groups

    def passes(self, step: Step) -> list[Pass]:
        """One pass if a bucket holds the whole step, as it does for each group of `split`."""
        members = np.flatnonzero(step.query_lens).tolist()
        if step.spec.layout is Layout.PAGED and step.max_query_len == 1:
            passes = list(self._decodes(step, members))
        else:
            passes = self._whole(step, members) or self._cut(step, members)
        for bucket, _ in passes:
            known = self.decode if bucket.is_decode else self.prefill
            if not known.find(*bucket) and bucket not in self._announced:
                self._announced.add(bucket)
                logger.warning(
                    "accel compiles the shape %s, which no bucket holds; to have it warmed up, "
                    "add a bucket or, outside a worker, raise ACCEL_HPU_MAX_TOKENS or "
                    "ACCEL_HPU_MAX_MODEL_LEN",
                    tuple(bucket),
                )
        return passes

    def key_rows(self, least: int) -> Iterator[int]:
        """The lengths, up to one that reaches `least`, that an encoder's keys are padded to."""
        longest = self.prefill.queries[-1]
        for rows in (*self.prefill.queries, *doubling(2 * longest, 2 * least)):
            yield rows
            if rows >= least:
                return

    def _whole(self, step: Step, members: list[int]) -> list[Pass]:
        if not 0 < len(members) <= self.settings.max_prompts:
            return []
        shape = needed_shape(_prompts(step, members), self.prefill, self.settings.merged_prefill)
        bucket = self.prefill.find(*shape)
        return [Pass(bucket, members)] if bucket else []

    def _cut(self, step: Step, members: list[int]) -> list[Pass]:
        is_single = step.query_lens == 1
        # A prompt of one token joins the decodes if there are any, and else the other prompts.
        has_decodes = step.spec.layout is Layout.PAGED and (is_single & (step.kv_lens > 1)).any()
        is_decode = (is_single & has_decodes).tolist()
        passes = list(self._decodes(step, [i for i in members if is_decode[i]]))
        prompts = _prompts(step, [i for i in members if not is_decode[i]])
        for pack in pack_prompts(prompts, self.prefill, self.settings):
            shape = needed_shape(pack, self.prefill, self.settings.merged_prefill)
            passes.append(Pass(self.prefill.round_up(*shape), sorted(p.id for p in pack)))
        return passes

    def _decodes(self, step: Step, members: list[int]) -> Iterator[Pass]:
        if not members:
            return
        blocks = (step.end_blocks - step.first_blocks)[members].tolist()
        for run in group_decodes(blocks, self.decode):
            part = slice(run.start, run.stop)
            yield Pass(self.decode.round_up(len(run), 1, sum(blocks[part])), members[part])


class BucketedStep(Step):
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

    @cached_property
    def positions(self) -> torch.Tensor:
        if self.device_kv_lens is not None:
            return super().positions
        positions = ranges(self.kv_lens - self.query_lens, self.query_lens)
        return upload(padded(positions, self.num_tokens), self.device)

    @cached_property
    def slots(self) -> torch.Tensor:
        if self.has_device_values:
            return super().slots
        is_paged = self.spec.layout is Layout.PAGED
        slots = self.host_slots if is_paged else np.zeros(0, np.int64)
        return upload(padded(slots, self.num_kv_tokens, -1), self.device)

    def last_token_indices(self) -> torch.Tensor:
        if self.capacity is not None:
            length = self.capacity.sequences
        else:
            unit = self.num_tokens if self.is_decode else self.planner.settings.max_prompts
            length = ceil_div(len(self.query_lens) or 1, unit) * unit
        last = np.where(self.query_lens, self.query_starts[1:] - 1, -1)
        return upload(padded(last, length, -1), self.device)

    def per_sequence_keys(self, owners: Ints) -> torch.Tensor:
        """The exact key count of each entry's sequence; 0 where the owner is -1."""
        if self.device_kv_lens is None:
            return upload(np.append(self.kv_lens, 0)[owners], self.device)
        return torch.nn.functional.pad(self.device_kv_lens, (0, 1))[upload(owners, self.device)]

    def blocks_at(self, owners: Ints, columns: Ints) -> torch.Tensor:
        """Entries of the block tables; any block at all where the owner is -1."""
        ids, entries = (
            self.tables.ids,
            np.where(owners < 0, 0, self.tables.starts[owners] + columns),
        )
        if not len(ids):
            return upload(entries, self.device)
        if isinstance(ids, torch.Tensor):
            return ids[upload(entries, self.device)].long()
        return upload(ids[entries].astype(np.int64), self.device)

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


def _prompts(step: Step, members: list[int]) -> list[Prompt]:
    contexts = np.maximum(step.kv_lens - step.first_keys - step.query_lens, 0)
    contexts *= step.query_lens > 0
    return list(map(Prompt, step.query_lens[members].tolist(), contexts[members].tolist(), members))

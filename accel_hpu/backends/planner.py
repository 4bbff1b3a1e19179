"""Cuts a step into passes, each of one compiled shape."""

import logging
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from accel.plugin import AttentionMetadata, Layout
from accel_hpu.backends.waves import waves
from accel_hpu.bucketing import Bucket, Buckets, Prompt, Settings, pack_prompts
from accel_hpu.bucketing.packing import group_decodes, needed_shape
from accel_hpu.bucketing.ranges import doubling

logger = logging.getLogger("accel")


class Pass(NamedTuple):
    bucket: Bucket
    members: list[int]  # indices of the step's sequences


class Planner:
    """Chooses each step's passes. It works on the host alone."""

    def __init__(self, settings: Settings, prefill: Buckets, decode: Buckets) -> None:
        self.settings, self.prefill, self.decode = settings, prefill, decode
        self._announced: set[Bucket] = set()

    def split(self, metadata: AttentionMetadata) -> list[list[int]]:
        """Groups of sequences, ordered so that a block is written before another reads it."""
        ready, inseparable = waves(metadata)
        groups = [each.members for wave in ready for each in self._cut(metadata, wave)]
        return [*groups, inseparable] if inseparable else groups

    def passes(self, metadata: AttentionMetadata) -> list[Pass]:
        """One pass if a bucket holds the whole step, as it does for each group of `split`."""
        members = np.flatnonzero(metadata.query_lens).tolist()
        if metadata.spec.layout is Layout.PAGED and metadata.max_query_len == 1:
            passes = list(self._decodes(metadata, members))
        else:
            passes = self._whole(metadata, members) or self._cut(metadata, members)
        for bucket in (each.bucket for each in passes):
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

    def _whole(self, metadata: AttentionMetadata, members: list[int]) -> list[Pass]:
        if not 0 < len(members) <= self.settings.max_prompts:
            return []
        shape = needed_shape(
            _prompts(metadata, members), self.prefill, self.settings.merged_prefill
        )
        bucket = self.prefill.find(*shape)
        return [Pass(bucket, members)] if bucket else []

    def _cut(self, metadata: AttentionMetadata, members: list[int]) -> list[Pass]:
        is_single = metadata.query_lens == 1
        # A prompt of one token joins the decodes if there are any, and else the other prompts.
        has_decodes = (
            metadata.spec.layout is Layout.PAGED and (is_single & (metadata.kv_lens > 1)).any()
        )
        is_decode = (is_single & has_decodes).tolist()
        passes = list(self._decodes(metadata, [i for i in members if is_decode[i]]))
        prompts = _prompts(metadata, [i for i in members if not is_decode[i]])
        for pack in pack_prompts(prompts, self.prefill, self.settings):
            shape = needed_shape(pack, self.prefill, self.settings.merged_prefill)
            passes.append(Pass(self.prefill.round_up(*shape), sorted(p.id for p in pack)))
        return passes

    def _decodes(self, metadata: AttentionMetadata, members: list[int]) -> Iterator[Pass]:
        if not members:
            return
        blocks = (metadata.end_blocks - metadata.first_blocks)[members].tolist()
        for run in group_decodes(blocks, self.decode):
            part = slice(run.start, run.stop)
            yield Pass(self.decode.round_up(len(run), 1, sum(blocks[part])), members[part])


def _prompts(metadata: AttentionMetadata, members: list[int]) -> list[Prompt]:
    contexts = np.maximum(metadata.kv_lens - metadata.first_keys - metadata.query_lens, 0)
    contexts *= metadata.query_lens > 0
    return list(
        map(Prompt, metadata.query_lens[members].tolist(), contexts[members].tolist(), members)
    )

"""Runs a step's passes, and puts their results back in order."""

from functools import cached_property

import numpy as np
import torch

from accel import KVCache
from accel.plugin import (
    AttentionImpl,
    AttentionInputs,
    AttentionMetadata,
    CacheWriter,
    Result,
    empty_result,
    to_device,
)
from accel_hpu.backends.bias import joined_results
from accel_hpu.backends.decode import DecodePass
from accel_hpu.backends.fused import TileKernel
from accel_hpu.backends.metadata import BucketedMetadata, padded
from accel_hpu.backends.prefill import PrefillPass
from accel_hpu.backends.writes import CACHE_FEATURES, Writes
from accel_hpu.device.graphs import Compiled


class BucketedImpl(AttentionImpl):
    def __init__(
        self, metadata: AttentionMetadata, kernel: TileKernel, decode: Compiled, writes: Writes
    ) -> None:
        self._kernel, self._decode, self._writes = kernel, decode, writes
        super().__init__(metadata)

    def update(self, metadata: AttentionMetadata) -> None:
        assert isinstance(metadata, BucketedMetadata)
        super().update(metadata)
        vars(self).pop("_write", None)
        self._passes = [
            DecodePass(metadata, each, self._decode)
            if each.bucket.is_decode
            else PrefillPass(metadata, each, self._kernel)
            for each in metadata.passes
        ]
        self._order = None
        if self._passes and not metadata.is_one_pass_in_order:
            rows = np.concatenate([each.rows for each in self._passes])
            order = np.full(metadata.num_tokens, len(rows))  # padding takes one extra, empty row
            order[rows[rows >= 0]] = np.flatnonzero(rows >= 0)
            self._order = to_device(order, metadata.device)

    def store(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        cache.store(k, v, self.metadata.slot_mapping, self._write, CACHE_FEATURES)

    @cached_property
    def _write(self) -> CacheWriter | None:
        metadata = self.metadata
        if metadata.has_device_values:
            return None
        slots = padded(metadata.slot_mapping_cpu, metadata.num_kv_tokens, -1)
        return self._writes.planned(slots, metadata.device)

    def forward(self, inputs: AttentionInputs) -> Result:
        spec = self.metadata.spec
        if not self._passes:
            return empty_result(spec, inputs.q, inputs.sinks)
        results = [each.attend(inputs) for each in self._passes]
        if self._order is None:
            return results[0]
        out, lse = joined_results([*results, empty_result(spec, inputs.q[:1], inputs.sinks)], 0)
        if not spec.return_lse or lse is None:
            return out.index_select(0, self._order), None
        return out.index_select(0, self._order), lse.index_select(0, self._order)

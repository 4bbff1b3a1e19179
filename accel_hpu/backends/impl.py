"""Runs a step's passes: gathers each one's queries, and puts the results back in order."""

import math

import numpy as np
import torch

from accel.plugin import (
    AttentionImpl,
    AttentionInputs,
    AttentionMetadata,
    Result,
    add_sinks,
    empty_result,
    to_device,
)
from accel_hpu.backends.decode import DecodePass
from accel_hpu.backends.fused import joined
from accel_hpu.backends.metadata import BucketedMetadata
from accel_hpu.backends.prefill import Attend, PrefillPass


class BucketedImpl(AttentionImpl):
    def __init__(self, metadata: AttentionMetadata, attend: Attend) -> None:
        self._attend = attend
        super().__init__(metadata)

    def update(self, metadata: AttentionMetadata) -> None:
        assert isinstance(metadata, BucketedMetadata)
        super().update(metadata)
        self._passes = [
            DecodePass(metadata, each)
            if each.bucket.is_decode
            else PrefillPass(metadata, each, self._attend)
            for each in metadata.passes
        ]
        self._rows = [to_device(each.rows.clip(min=0), metadata.device) for each in self._passes]
        sources = np.concatenate([np.zeros(0, np.int64), *(p.rows.ravel() for p in self._passes)])
        order = np.zeros(metadata.num_tokens, np.int64)
        order[sources[sources >= 0]] = np.flatnonzero(sources >= 0)
        self._order = to_device(order, metadata.device)
        is_padding = np.arange(metadata.num_tokens) >= metadata.total_queries
        self._is_padding = to_device(is_padding[:, None], metadata.device)

    def forward(self, inputs: AttentionInputs) -> Result:
        q, k, v, sinks = inputs.q, inputs.k, inputs.v, inputs.sinks
        spec = self.metadata.spec
        if not self._passes:
            return empty_result(spec, q, sinks)
        passes = zip(self._passes, self._rows, strict=True)
        outs, lses = zip(*(each.attend(q[rows], k, v) for each, rows in passes), strict=True)
        result = self._in_order(outs).masked_fill(self._is_padding[..., None], 0)
        if not spec.return_lse and sinks is None:
            return result, None
        lse = self._in_order(lses).masked_fill(self._is_padding, -math.inf)
        return (result, lse) if sinks is None else add_sinks(result, lse, sinks)

    def _in_order(self, parts: tuple[torch.Tensor, ...]) -> torch.Tensor:
        return joined([part.flatten(0, 1) for part in parts]).index_select(0, self._order)

"""A plan's passes: the step's queries dealt out to them, and their results put back in order."""

import math

import numpy as np
import torch
from accel.attn.kernel import Launch
from accel.attn.step import Step
from accel.attn.tensors import Result, upload

from accel.attn.merge import add_sinks
from accel.attn.results import without_keys
from accel_hpu.backends.flat_decode import DecodePass
from accel_hpu.backends.fused import joined
from accel_hpu.backends.merged_prefill import Attend, PrefillPass
from accel_hpu.passes import BucketedStep


class BucketedLaunch(Launch):
    def __init__(self, step: Step, attend: Attend) -> None:
        self._attend = attend
        super().__init__(step)

    def update(self, step: Step) -> None:
        assert isinstance(step, BucketedStep)
        super().update(step)
        self._passes = [
            DecodePass(step, each)
            if each.bucket.is_decode
            else PrefillPass(step, each, self._attend)
            for each in step.passes
        ]
        self._rows = [upload(each.rows.clip(min=0), step.device) for each in self._passes]
        dealt = np.concatenate([np.zeros(0, np.int64), *(p.rows.ravel() for p in self._passes)])
        order = np.zeros(step.num_tokens, np.int64)
        order[dealt[dealt >= 0]] = np.flatnonzero(dealt >= 0)
        self._order = upload(order, step.device)
        is_padding = np.arange(step.num_tokens) >= step.total_queries
        self._is_padding = upload(is_padding[:, None], step.device)

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> Result:
        spec = self.step.spec
        if not self._passes:
            return without_keys(spec, q, sinks)
        dealt = zip(self._passes, self._rows, strict=True)
        outs, lses = zip(*(each.attend(q[rows], k, v) for each, rows in dealt), strict=True)
        result = self._in_order(outs).masked_fill(self._is_padding[..., None], 0)
        if not spec.return_lse and sinks is None:
            return result, None
        lse = self._in_order(lses).masked_fill(self._is_padding, -math.inf)
        return (result, lse) if sinks is None else add_sinks(result, lse, sinks)

    def _in_order(self, parts: tuple[torch.Tensor, ...]) -> torch.Tensor:
        return joined([part.flatten(0, 1) for part in parts]).index_select(0, self._order)

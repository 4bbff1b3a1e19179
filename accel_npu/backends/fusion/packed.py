"""Packed calls of `npu_fusion_attention`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from accel.plugin import (
    AttentionInputs,
    DenseKernel,
    Result,
    Rows,
    Segments,
    VarlenImpl,
    add_sinks,
    indptr,
    ragged_arange,
    to_device,
)
from accel_npu.backends.base import MAX_TOKENS
from accel_npu.backends.fusion.call import call_fusion, window_options

MAX_SEQUENCES = 1024


class PackedImpl(VarlenImpl):
    def kernels(self) -> Iterator[tuple[Segments, DenseKernel]]:
        metadata, spec = self.metadata, self.metadata.spec
        for group in Segments.of(metadata).groups(MAX_SEQUENCES, MAX_TOKENS, counts_keys=True):
            options = window_options(spec, metadata.device) | {
                "actual_seq_qlen": group.query_lens.cumsum().tolist(),
                "actual_seq_kvlen": group.kv_lens.cumsum().tolist(),
            }
            order = self._lse_order(group) if spec.return_lse or spec.has_sinks else None
            yield group, partial(self._attend, options, group.key_rows(metadata), order)

    def _lse_order(self, group: Segments) -> torch.Tensor:
        """`[rows, heads]`. Within each sequence, the operator's statistics lie head by head."""
        lens, heads = group.query_lens, self.metadata.spec.num_heads
        first_head = ragged_arange(indptr(lens)[:-1] * heads, lens)
        order = first_head[:, None] + lens.repeat(lens)[:, None] * np.arange(heads)
        return to_device(order, self.metadata.device)

    def _attend(
        self,
        options: dict[str, Any],
        key_rows: Rows,
        order: torch.Tensor | None,
        inputs: AttentionInputs,
    ) -> Result:
        q, k, v = inputs.q, inputs.k[key_rows], inputs.v[key_rows]
        out, lse = call_fusion(self.metadata.spec, q, k, v, order is not None, **options)
        if lse is None:
            return out, None
        lse = lse.flatten()[order]
        return (out, lse) if inputs.sinks is None else add_sinks(out, lse, inputs.sinks)

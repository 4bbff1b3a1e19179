"""`ASCEND_FUSION`: encoders, dense masks, gradients, float32 and unusual head sizes."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from accel.attn.kernel import DenseCall, Launch
from accel.attn.limits import HALF_DTYPES, Feature, Limits
from accel.attn.portable import PortableBackend
from accel.attn.portable.dense import attend_dense
from accel.attn.portable.ragged import PagedLaunch
from accel.attn.shape import Shape
from accel.attn.step import Step, blind_rows
from accel.attn.tensors import Result, upload

from accel.attn.merge import add_sinks
from accel.attn.results import without_keys
from accel.attn.spec import Layout
from accel.attn.tables import offsets, ranges
from accel_npu.backends.base import MAX_HEADS, MAX_TOKENS, AscendBackend
from accel_npu.backends.fusion_call import band_options, call_fusion
from accel_npu.backends.graph import is_capturing, refuse_capture
from accel_npu.backends.ragged import Call, RaggedLaunch, Rows
from accel_npu.backends.segments import Segments
from accel_npu.machine import FUSED_CHIPS

MAX_SEQUENCES = 1024
MAX_MASK_ELEMENTS = 2**26
NEGLIGIBLE_BIAS = -1e30  # as good as hidden, and still finite once the operator has scaled it


class FusionBackend(AscendBackend):
    name = "ASCEND_FUSION"
    limits = Limits(
        chips=FUSED_CHIPS,
        dtypes=(*HALF_DTYPES, torch.float32),
        head_sizes=range(1, 769),
        max_heads=MAX_HEADS,
        max_tokens=MAX_TOKENS,
        lacks=(Feature.SOFTCAP, Feature.LSE_GRADIENTS, Feature.NONPOSITIVE_SCALE),
    )

    def _bind(self, shape: Shape) -> DenseCall:
        return self._attend

    def _prepare(self, step: Step) -> Launch:
        if self.spec.layout is Layout.PACKED:
            return _PackedLaunch(step)
        # The operator has no block table, so keys are gathered a few sequences at a time.
        return PagedLaunch(step, self._attend, PortableBackend.gather_bytes)

    def _attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor | None,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None = None,
        kv_lens: torch.Tensor | None = None,
    ) -> Result:
        if is_capturing():
            refuse_capture(self.name)
        if mask is None and kv_lens is None:
            return self._attend_unmasked(q, k, v, sinks)
        is_added = mask is not None and mask.is_floating_point()
        if is_added:  # the operator wants a bias in its inputs' dtype, and it must not be rounded
            q, k, v = q.float(), k.float(), v.float()
        kernel = partial(self._attend_masked, is_added)
        with torch.autocast(q.device.type, enabled=False):  # it would be a hidden downcast
            result, lse = attend_dense(self.spec, kernel, q, k, v, mask, sinks, kv_lens)
        return result.to(self.spec.dtype), lse

    def _attend_unmasked(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, sinks: torch.Tensor | None
    ) -> Result:
        spec, queries = self.spec, q.shape[1]
        blind = int(blind_rows(spec, np.array(queries), np.array(k.shape[1])))
        needs_lse = spec.return_lse or sinks is not None
        options = band_options(spec, self.device)
        out, lse = call_fusion(spec, q[:, blind:], k, v, needs_lse, **options)
        lse = None if lse is None else lse.transpose(1, 2)
        if blind:
            zeros, no_lse = without_keys(spec, q[:, :blind], None)
            out = torch.cat([zeros, out], 1)
            lse = None if lse is None or no_lse is None else torch.cat([no_lse, lse], 1)
        return (out, lse) if sinks is None or lse is None else add_sinks(out, lse, sinks)

    def _attend_masked(
        self,
        is_added: bool,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        bias: torch.Tensor | None,
        is_causal: bool,
        needs_lse: bool,
    ) -> Result:
        """A `FusedKernel`. The operator broadcasts no query axis, so it gets a band at a time."""
        assert bias is not None
        batch, heads, queries, _ = q.shape
        planes = (batch, heads) if is_added or bias.shape[1] > 1 else (len(bias), 1)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2).contiguous(), v.transpose(1, 2).contiguous()
        top = None
        if is_added:  # the bias joins the scores before the scale does
            top = bias.amax(-1, keepdim=True).to(torch.promote_types(bias.dtype, torch.float32))
            added = ((bias - top) / self.spec.scale).clamp(min=NEGLIGIBLE_BIAS).float()
        whole = {"atten_mask": bias == -math.inf} | ({"pse": added} if is_added else {})
        rows = max(1, MAX_MASK_ELEMENTS // (math.prod(planes) * k.shape[1]))
        parts = []
        for first in range(0, queries, rows):
            band = slice(first, first + rows)
            options: dict[str, Any] = {
                name: values.expand(*planes, queries, -1)[:, :, band].contiguous()
                for name, values in whole.items()
            }
            parts.append(
                call_fusion(self.spec, q[:, band], k, v, needs_lse, sparse_mode=1, **options)
            )
        out = torch.cat([part for part, _ in parts], 1) if len(parts) > 1 else parts[0][0]
        if not needs_lse:
            return out.transpose(1, 2), None
        lse = torch.cat([part for _, part in parts if part is not None], 2)
        return out.transpose(1, 2), lse if top is None else lse + top[..., 0]


class _PackedLaunch(RaggedLaunch):
    def _calls(self) -> Iterator[tuple[Segments, Call]]:
        spec, device = self.step.spec, self.step.device
        for group in Segments.of(self.step).groups(MAX_SEQUENCES, MAX_TOKENS, counts_keys=True):
            options = band_options(spec, device) | {
                "actual_seq_qlen": group.query_lens.cumsum().tolist(),
                "actual_seq_kvlen": group.kv_lens.cumsum().tolist(),
            }
            order = self._lse_order(group) if spec.return_lse or spec.has_sinks else None
            yield group, partial(self._attend, options, self._key_rows(group), order)

    def _lse_order(self, group: Segments) -> torch.Tensor:
        """`[rows, heads]`. Within each sequence, the operator's statistics lie head by head."""
        lens, heads = group.query_lens, self.step.spec.num_heads
        first_head = ranges(offsets(lens)[:-1] * heads, lens)
        order = first_head[:, None] + lens.repeat(lens)[:, None] * np.arange(heads)
        return upload(order, self.step.device)

    def _attend(
        self,
        options: dict[str, Any],
        key_rows: Rows,
        order: torch.Tensor | None,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
    ) -> Result:
        spec = self.step.spec
        out, lse = call_fusion(spec, q, k[key_rows], v[key_rows], order is not None, **options)
        if lse is None:
            return out, None
        lse = lse.flatten()[order]
        return (out, lse) if sinks is None else add_sinks(out, lse, sinks)

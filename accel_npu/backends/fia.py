"""`ASCEND_FIA`: prefill, with or without a cached prefix, and decode, mixed in one call."""

from collections.abc import Iterator
from functools import partial

import torch
from accel.attn.kernel import DenseCall, Launch
from accel.attn.limits import HALF_DTYPES, Feature, Limits
from accel.attn.shape import Shape
from accel.attn.step import Step
from accel.attn.tensors import Result, upload

from accel.attn.cache import KVCache
from accel.attn.spec import AttentionSpec, Layout
from accel.machine import Machine
from accel_npu import masks
from accel_npu.backends.base import MAX_HEADS, MAX_TOKENS, AscendBackend
from accel_npu.backends.fia_call import MAX_SEQUENCES, FiaCall, Lengths, as_fia_cache
from accel_npu.backends.fia_fixed import FixedFiaLaunch, fits_one_call
from accel_npu.backends.pages import BLOCK_SIZE, Pages
from accel_npu.backends.ragged import Call, RaggedLaunch, Rows, as_packed
from accel_npu.backends.segments import Segments
from accel_npu.backends.writes import Write, best_write
from accel_npu.machine import CANN, FUSED_CHIPS


class FiaBackend(AscendBackend):
    name = "ASCEND_FIA"
    supports_capture = True
    limits = Limits(
        packages=(CANN,),
        min_version="8.3",
        chips=FUSED_CHIPS,
        dtypes=HALF_DTYPES,
        head_sizes=(64, 128),  # those that every release from 8.3 takes
        max_group_size=64,
        block_size_multiple=BLOCK_SIZE,
        max_heads=MAX_HEADS,
        max_tokens=MAX_TOKENS,
        lacks=(
            Feature.TWO_SIDED_WINDOW,
            Feature.SOFTCAP,
            Feature.MASK,
            Feature.GRADIENTS,
            Feature.OTHER_VALUE_SIZE,
            Feature.NONPOSITIVE_SCALE,
            Feature.DEVICE_VALUES,
            Feature.ODD_CACHE,
        ),
    )

    def __init__(self, spec: AttentionSpec, device: torch.device, machine: Machine) -> None:
        super().__init__(spec, device, machine)
        self.supports_capture = spec.layout is not Layout.DENSE
        self._write = best_write(machine)
        self._mask = None
        if spec.is_causal:  # made now, as its first use may be inside a capture
            self._mask = masks.template(masks.Operator.FIA, torch.int8, device)

    def _bind(self, shape: Shape) -> DenseCall:
        return as_packed(self.spec, self.device, shape, self._prepare)

    def _prepare(self, step: Step) -> Launch:
        if step.capacity is not None and fits_one_call(step.capacity):
            return FixedFiaLaunch(step, self._mask, self._write)
        return FiaLaunch(step, self._mask, self._write)


class FiaLaunch(RaggedLaunch):
    def __init__(self, step: Step, mask: torch.Tensor | None, write: Write) -> None:
        self._mask, self._write = mask, write
        self.can_be_captured = step.capacity is None  # whose lengths never change
        super().__init__(step)

    def write(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        self._write(cache, k, v, self._slots[: len(k)])

    def _calls(self) -> Iterator[tuple[Segments, Call]]:
        step = self.step
        if step.spec.layout is Layout.PACKED:
            for group in Segments.of(step).groups(MAX_SEQUENCES, MAX_TOKENS, counts_keys=True):
                lengths = Lengths(
                    query_ends=group.query_lens.cumsum().tolist(),
                    keys=group.kv_lens.cumsum().tolist(),
                )
                yield group, partial(self._attend_packed, lengths, self._key_rows(group))
            return
        self._slots, pages = step.slots.int(), Pages(step)
        for group in pages.segments().groups(MAX_SEQUENCES, MAX_TOKENS, counts_keys=False):
            lengths = Lengths(
                query_ends=group.query_lens.cumsum().tolist(),
                keys=group.kv_lens.tolist(),
                table=upload(pages.table(group), step.device),
            )
            yield group, partial(self._attend_paged, lengths)

    def _attend_packed(
        self,
        lengths: Lengths,
        key_rows: Rows,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
    ) -> Result:
        call = FiaCall(self.step.spec, self._mask, sinks)
        return call(q, k[key_rows].contiguous(), v[key_rows].contiguous(), lengths)

    def _attend_paged(
        self,
        lengths: Lengths,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
    ) -> Result:
        call = FiaCall(self.step.spec, self._mask, sinks)
        return call(q, as_fia_cache(k), as_fia_cache(v), lengths)

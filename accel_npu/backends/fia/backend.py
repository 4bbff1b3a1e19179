import torch

import accel
from accel.plugin import (
    HALF_DTYPES,
    AttentionImpl,
    AttentionMetadata,
    BatchDescriptor,
    Capabilities,
    DenseKernel,
    Feature,
    Layout,
    Machine,
    dense_as_packed,
)
from accel_npu import masks
from accel_npu.backends.base import MAX_HEADS, MAX_TOKENS, AscendBackend
from accel_npu.backends.fia.eager import EagerImpl
from accel_npu.backends.fia.fixed import FixedImpl, fits_one_call
from accel_npu.backends.pages import PAGE_SIZE
from accel_npu.backends.writes import best_writer
from accel_npu.device.machine import CANN, FUSED_CHIPS


class FiaBackend(AscendBackend):
    name = "ASCEND_FIA"
    supports_capture = True
    capabilities = Capabilities(
        packages=(CANN,),
        min_version="8.3",
        chips=FUSED_CHIPS,
        dtypes=HALF_DTYPES,
        head_sizes=(64, 128),  # those that every release from 8.3 takes
        max_group_size=64,
        block_size_multiple=PAGE_SIZE,
        max_heads=MAX_HEADS,
        max_tokens=MAX_TOKENS,
        features=(Feature.WINDOW, Feature.SINKS, Feature.LSE),
    )

    def __init__(self, spec: accel.AttentionSpec, device: torch.device, machine: Machine) -> None:
        super().__init__(spec, device, machine)
        self.supports_capture = spec.layout is not Layout.DENSE
        self._writer = best_writer(machine)
        self._mask = None
        if spec.is_causal:  # made now, as its first use may be inside a capture
            self._mask = masks.template(masks.Operator.FIA, torch.int8, device)

    def build_dense(self, descriptor: BatchDescriptor) -> DenseKernel:
        return dense_as_packed(self, descriptor, self.build_varlen)

    def build_varlen(self, metadata: AttentionMetadata) -> AttentionImpl:
        if metadata.capacity is None:  # its lengths never change, so a graph may keep them
            return EagerImpl(metadata, self._mask, self._writer)
        if fits_one_call(metadata.capacity):
            return FixedImpl(metadata, self._mask, self._writer)
        return self.uncapturable(EagerImpl(metadata, self._mask, self._writer))

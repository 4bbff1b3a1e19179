"""`TRITON_ATTN`: our own kernels, for every layout, on any chip that Triton serves."""

from functools import cached_property
from typing import TYPE_CHECKING

import torch

from accel.attn.backend import AttentionBackend
from accel.attn.capabilities import HALF_DTYPES, Capabilities, Feature
from accel.attn.descriptor import BatchDescriptor
from accel.attn.impl import AttentionImpl, DenseKernel
from accel.attn.metadata import AttentionMetadata
from accel.kernels.runtime import DeviceRuntime

if TYPE_CHECKING:
    from accel.kernels.triton.builder import KernelBuilder


class TritonBackend(AttentionBackend):
    """A vendor's subclass supplies `device_runtime`, and says which of its chips will do."""

    name = "TRITON_ATTN"
    capabilities = Capabilities(
        packages=("triton",),
        dtypes=(*HALF_DTYPES, torch.float32),
        head_sizes=range(1, 513),
        features=(
            *(Feature.WINDOW, Feature.TWO_SIDED_WINDOW, Feature.SOFTCAP, Feature.SINKS),
            *(Feature.LSE, Feature.MASK, Feature.GENERAL_MASK, Feature.OTHER_VALUE_SIZE),
            *(Feature.NONPOSITIVE_SCALE, Feature.DEVICE_VALUES, Feature.UNALIGNED_CACHE),
        ),
    )
    supports_capture = True

    def device_runtime(self) -> DeviceRuntime:
        raise NotImplementedError

    def warm_up(self) -> None:
        self._builder.build_all()

    def build_dense(self, descriptor: BatchDescriptor) -> DenseKernel:
        from accel.kernels.triton.dense import DenseAttention

        return DenseAttention(self._builder, descriptor)

    def build_varlen(self, metadata: AttentionMetadata) -> AttentionImpl:
        from accel.kernels.triton.varlen import TritonImpl

        return TritonImpl(self._builder, metadata)

    @cached_property
    def _builder(self) -> "KernelBuilder":
        from accel.kernels.triton.builder import KernelBuilder

        return KernelBuilder(self.spec, self.block_size, self.device_runtime())

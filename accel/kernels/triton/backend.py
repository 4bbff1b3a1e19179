"""`TRITON_ATTN`: our own kernels, for every layout, on any chip that Triton serves."""

from functools import cached_property
from typing import TYPE_CHECKING

import torch

from accel.attn.backend import AttentionBackend
from accel.attn.capabilities import HALF_DTYPES, Capabilities, Feature
from accel.attn.descriptor import BatchDescriptor
from accel.attn.device_metadata import DeviceMetadata
from accel.attn.impl import AttentionImpl, DenseKernel, DeviceImpl
from accel.attn.metadata import AttentionMetadata
from accel.kernels.runtime import DeviceRuntime
from accel.kernels.schedule.device import MAX_DEVICE_SEQUENCES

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
        plans_on_device=True,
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

    def build_on_device(self, metadata: DeviceMetadata) -> DeviceImpl:
        from accel.kernels.triton.varlen import TritonDeviceImpl

        if metadata.capacity.sequences > MAX_DEVICE_SEQUENCES:
            return super().build_on_device(metadata)
        return TritonDeviceImpl(self._builder, metadata)

    @cached_property
    def _builder(self) -> "KernelBuilder":
        from accel.kernels.triton.builder import KernelBuilder

        return KernelBuilder(self.spec, self.block_size, self.device_runtime())

"""`TRITON_ATTN`: our own kernels, for every layout, on any chip that Triton serves."""

import importlib
from dataclasses import replace
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING

import torch

from accel.attn.backend import AttentionBackend
from accel.attn.capabilities import HALF_DTYPES, Capabilities, Feature
from accel.attn.descriptor import BatchDescriptor
from accel.attn.device_metadata import DeviceMetadata
from accel.attn.impl import AttentionImpl, DenseKernel, DeviceImpl
from accel.attn.metadata import AttentionMetadata
from accel.attn.spec import AttentionSpec
from accel.kernels.runtime import DeviceRuntime
from accel.kernels.schedule.device import MAX_DEVICE_SEQUENCES
from accel.machine import Machine, Package, probe_package

if TYPE_CHECKING:
    from accel.kernels.triton.builder import KernelBuilder

MAX_HEAD_SIZE, MAX_LATENT_SIZE = 512, 576


def probe_triton(backend: str) -> Package | None:
    """Triton, which counts as broken if it was built without this vendor's backend."""

    def check(triton: ModuleType) -> str:
        if backend not in importlib.import_module("triton.backends").backends:
            raise ImportError(f"it has no {backend} backend; install the one that torch asks for")
        return str(triton.__version__)

    return probe_package("triton", "triton", check)


class TritonBackend(AttentionBackend):
    """A vendor's subclass supplies `device_runtime`, and says which of its chips will do."""

    name = "TRITON_ATTN"
    capabilities = Capabilities(
        packages=("triton",),
        dtypes=(*HALF_DTYPES, torch.float32),
        head_sizes=range(1, MAX_HEAD_SIZE + 1),
        features=(
            *(Feature.WINDOW, Feature.TWO_SIDED_WINDOW, Feature.SOFTCAP, Feature.SINKS),
            *(Feature.LSE, Feature.MASK, Feature.GENERAL_MASK, Feature.OTHER_VALUE_SIZE),
            *(Feature.NONPOSITIVE_SCALE, Feature.DEVICE_VALUES, Feature.UNALIGNED_CACHE),
            *(Feature.FP8_CACHE, Feature.INT8_CACHE, Feature.LATENT, Feature.KEY_INDICES),
            *(Feature.TREE_MASK, Feature.SPANS, Feature.WINDOW_IN_SPANS, Feature.CHUNK),
            *(Feature.ALIBI, Feature.BLOCK_MASK),
        ),
        plans_on_device=True,
    )
    supports_capture = True

    @classmethod
    def capabilities_on(cls, machine: Machine, spec: AttentionSpec | None = None) -> Capabilities:
        if spec and spec.latent and spec.value_head_size <= MAX_HEAD_SIZE:
            return replace(cls.capabilities, head_sizes=range(1, MAX_LATENT_SIZE + 1))
        return cls.capabilities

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

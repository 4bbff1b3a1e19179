"""`HOPPER_ATTN`: our own kernels for the H100 and H200, for all layouts and all kinds of steps."""

from functools import partial

import torch

from accel import AttentionBackend, AttentionSpec, KVCache
from accel.kernels import HostWorkList
from accel.plugin import (
    HALF_DTYPES,
    AttentionImpl,
    AttentionInputs,
    AttentionMetadata,
    BatchDescriptor,
    Capabilities,
    DenseKernel,
    Feature,
    Machine,
    MaskKind,
    Result,
)
from accel_cuda.kernels import cache_write
from accel_cuda.kernels.sm90.launch import Launcher
from accel_cuda.kernels.sm90.traits import KernelTraits
from accel_cuda.kernels.sm90.work import dense_work, planned_work


class HopperBackend(AttentionBackend):
    name = "HOPPER_ATTN"
    supports_capture = True
    capabilities = Capabilities(
        packages=("nvrtc",),
        capabilities=("9.0",),
        dtypes=HALF_DTYPES,
        head_sizes=range(8, 257, 8),
        max_group_size=128,
        block_size_multiple=8,
        features=(
            *(Feature.WINDOW, Feature.TWO_SIDED_WINDOW, Feature.SOFTCAP, Feature.SINKS),
            *(Feature.LSE, Feature.MASK, Feature.OTHER_VALUE_SIZE, Feature.DEVICE_VALUES),
        ),
    )

    def __init__(self, spec: AttentionSpec, device: torch.device, machine: Machine) -> None:
        super().__init__(spec, device, machine)
        self._launchers: dict[bool, Launcher] = {}

    def _launcher(self, masked: bool = False) -> Launcher:
        if masked not in self._launchers:
            spec, device = self.spec, self.device
            traits = KernelTraits.of(spec, self.block_size, masked)
            if traits.paged:  # so that a first write, perhaps in a capture, compiles nothing
                sizes = self.block_size, spec.head_size, spec.value_head_size
                cache_write.load(device.index, spec.dtype.itemsize, *sizes)
            self._launchers[masked] = Launcher(spec, traits, device)
        return self._launchers[masked]

    def build_dense(self, descriptor: BatchDescriptor) -> DenseKernel:
        launcher = self._launcher(descriptor.mask is not MaskKind.NONE)
        return partial(
            launcher.attend, dense_work(self.spec, launcher.traits, launcher.sms, descriptor)
        )

    def build_varlen(self, metadata: AttentionMetadata) -> AttentionImpl:
        return _HopperImpl(metadata, self._launcher())


class _HopperImpl(AttentionImpl):
    def __init__(self, metadata: AttentionMetadata, launcher: Launcher) -> None:
        self.metadata, self._launcher = metadata, launcher
        self._work = planned_work(launcher.runtime, metadata, launcher.traits, launcher.sms)
        assert isinstance(self._work.work_list, HostWorkList)
        self._work_list = self._work.work_list

    def update(self, metadata: AttentionMetadata) -> None:
        self._work_list.update(metadata)
        self.metadata = metadata

    def store(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        self._work_list.use_on(self._launcher.runtime.current_stream())
        cache.store(k, v, self._work_list.slot_mapping, cache_write.write)

    def forward(self, inputs: AttentionInputs) -> Result:
        return self._launcher.attend(self._work, inputs)

"""`HOPPER_ATTN`: our own kernels for the H100 and H200, for all layouts and all kinds of steps."""

from functools import cached_property, partial

import torch

from accel.attn.backend import AttentionBackend
from accel.attn.cache import KVCache, apart_from
from accel.attn.capabilities import HALF_DTYPES, Capabilities, Feature
from accel.attn.descriptor import BatchDescriptor, MaskKind
from accel.attn.impl import AttentionImpl, DenseKernel
from accel.attn.metadata import AttentionMetadata
from accel.attn.spec import AttentionSpec
from accel.machine import Machine
from accel.utils.tensors import Result
from accel_cuda.jit import runtime
from accel_cuda.kernels import cache_write
from accel_cuda.kernels.sm90.launch import Launcher
from accel_cuda.kernels.sm90.traits import KernelTraits
from accel_cuda.kernels.sm90.work import dense_work, planned_work


class HopperBackend(AttentionBackend):
    name = "HOPPER_ATTN"
    supports_capture = True
    limits = Capabilities(
        packages=("nvrtc",),
        capabilities=("9.0",),
        dtypes=HALF_DTYPES,
        head_sizes=range(8, 257, 8),
        max_group_size=128,
        block_size_multiple=8,
        lacks=(
            Feature.GENERAL_MASK,
            Feature.GRADIENTS,
            Feature.NONPOSITIVE_SCALE,
            Feature.UNALIGNED_CACHE,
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

    def build_dense(self, shape: BatchDescriptor) -> DenseKernel:
        launcher = self._launcher(shape.mask is not MaskKind.NONE)
        return partial(launcher.attend, dense_work(self.spec, launcher.traits, launcher.sms, shape))

    def build_varlen(self, metadata: AttentionMetadata) -> AttentionImpl:
        return _HopperLaunch(metadata, self._launcher())


class _HopperLaunch(AttentionImpl):
    def __init__(self, metadata: AttentionMetadata, launcher: Launcher) -> None:
        self.metadata, self._launcher = metadata, launcher
        self._work = planned_work(metadata, launcher.traits, launcher.sms)
        assert self._work.work_list
        self._work_list = self._work.work_list

    @cached_property
    def _slots(self) -> torch.Tensor:
        return self._work_list.buffer[self._work_list.slots_at : self._work_list.blocks_at]

    def update(self, metadata: AttentionMetadata) -> None:
        self._work_list.update(metadata)
        self.metadata = metadata

    def write(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        if runtime.current_device() != (index := self.metadata.device.index):
            with torch.cuda.device(index):
                return self.write(k, v, cache)
        self._work_list.use_on(runtime.current_stream(index))
        k, v = apart_from(cache, k, v)
        return cache_write.write(cache, k, v, self._slots)

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> Result:
        return self._launcher.attend(self._work, q, k, v, None, sinks, out)

"""`HOPPER_ATTN`: our own kernels for the H100 and H200, for all layouts and all kinds of steps."""

import dataclasses
import logging
from functools import cache, cached_property, partial

import torch

from accel import AttentionBackend, AttentionSpec, Batch, KVCache
from accel.kernels import MAX_DEVICE_SEQUENCES, DeviceWorkList, HostWorkList
from accel.plugin import (
    HALF_DTYPES,
    AttentionImpl,
    AttentionInputs,
    AttentionMetadata,
    BatchDescriptor,
    BuildError,
    Capabilities,
    DenseKernel,
    DeviceImpl,
    DeviceMetadata,
    Feature,
    Machine,
    MaskKind,
    Result,
)
from accel_cuda.kernels import cache_write
from accel_cuda.kernels.sm90.latent import support as latent
from accel_cuda.kernels.sm90.latent.launch import LatentLauncher
from accel_cuda.kernels.sm90.launch import Launcher
from accel_cuda.kernels.sm90.quantize import gains_in_8_bits
from accel_cuda.kernels.sm90.traits import MAX_SPARSE_KEYS, KernelTraits

logger = logging.getLogger("accel")


class HopperBackend(AttentionBackend):
    name = "HOPPER_ATTN"
    supports_capture = True
    capabilities = Capabilities(
        packages=("nvrtc",),
        capabilities=("9.0",),
        dtypes=HALF_DTYPES,
        head_sizes=range(8, 257, 8),
        max_group_size=128,
        features=(
            *(Feature.WINDOW, Feature.TWO_SIDED_WINDOW, Feature.SOFTCAP, Feature.SINKS),
            *(Feature.LSE, Feature.MASK, Feature.OTHER_VALUE_SIZE, Feature.DEVICE_VALUES),
            *(Feature.TREE_MASK, Feature.SPANS, Feature.WINDOW_IN_SPANS, Feature.CHUNK),
            *(Feature.ALIBI, Feature.BLOCK_MASK, Feature.FP8_CACHE, Feature.INT8_CACHE),
        ),
    )

    def __init__(self, spec: AttentionSpec, device: torch.device, machine: Machine) -> None:
        super().__init__(spec, device, machine)
        self._launchers: dict[tuple[bool, bool], Launcher] = {}

    @classmethod
    def capabilities_on(cls, machine: Machine, spec: AttentionSpec | None = None) -> Capabilities:
        triton = machine.package("triton")  # the device's scheduler is written in it
        if spec and latent.serves(spec):
            return latent.capabilities(bool(triton and not triton.fault))
        is_sparse, is_8_bit = bool(spec and spec.sparse_block), bool(spec and spec.kv_dtype)
        return _adapted(cls.capabilities, bool(triton and not triton.fault), is_sparse, is_8_bit)

    def _launcher(self, masked: bool = False, in_8_bits: bool = False) -> Launcher:
        if (masked, in_8_bits) not in self._launchers:
            spec, device = self.spec, self.device
            traits = KernelTraits.of(spec, self.block_size, masked)
            if traits.paged:  # so that a first write, perhaps in a capture, compiles nothing
                cache_write.prepare(spec, self.block_size, device)
            traits = traits.in_8_bits() if in_8_bits else traits
            self._launchers[masked, in_8_bits] = Launcher(spec, traits, device)
        return self._launchers[masked, in_8_bits]

    @cached_property
    def _step_launcher(self) -> Launcher | LatentLauncher:
        if not latent.serves(self.spec):
            return self._launcher()
        cache_write.prepare(self.spec, self.block_size, self.device)
        return LatentLauncher(self.spec, self.block_size, self.device)

    def build_dense(self, descriptor: BatchDescriptor) -> DenseKernel:
        masked = descriptor.mask is not MaskKind.NONE
        launcher = self._launcher(masked, gains_in_8_bits(self.spec, descriptor))
        return partial(launcher.attend, launcher.planner.dense(descriptor))

    def build_varlen(self, metadata: AttentionMetadata) -> AttentionImpl:
        return _HopperImpl(metadata, self._step_launcher)

    def build_on_device(self, metadata: DeviceMetadata) -> DeviceImpl:
        launcher = self._step_launcher
        if (
            self.capabilities.plans_on_device
            and metadata.capacity.sequences <= MAX_DEVICE_SEQUENCES
        ):
            try:
                return _HopperDeviceImpl(metadata, launcher)
            except BuildError as error:
                _announce_host_plans(str(error))
        return super().build_on_device(metadata)


class _HopperImpl(AttentionImpl):
    def __init__(self, metadata: AttentionMetadata, launcher: Launcher | LatentLauncher) -> None:
        self.metadata, self._launcher = metadata, launcher
        self._work = launcher.planner.on_host(metadata)
        assert isinstance(self._work.work_list, HostWorkList)
        self._work_list = self._work.work_list

    def update(self, metadata: AttentionMetadata) -> None:
        self._work_list.update(metadata)
        self.metadata = metadata

    def store(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        self._work_list.use_on(self._launcher.runtime.current_stream())
        cache.store(k, v, self._work_list.slot_mapping, cache_write.write, cache_write.FEATURES)

    def forward(self, inputs: AttentionInputs) -> Result:
        return self._launcher.attend(self._work, inputs)


class _HopperDeviceImpl(DeviceImpl):
    def __init__(self, metadata: DeviceMetadata, launcher: Launcher | LatentLauncher) -> None:
        self.metadata, self._launcher = metadata, launcher
        self._work = launcher.planner.on_device(metadata)
        assert isinstance(self._work.work_list, DeviceWorkList)
        self._work_list = self._work.work_list

    def refresh(self, batch: Batch | None) -> None:
        self._work_list.refresh(batch)

    def forward(self, inputs: AttentionInputs) -> Result:
        return self._launcher.attend(self._work, inputs)


@cache
def _adapted(
    capabilities: Capabilities, has_triton: bool, is_sparse: bool, is_8_bit: bool
) -> Capabilities:
    if is_8_bit:  # rows are read in chunks of 16 bytes
        capabilities = dataclasses.replace(capabilities, head_sizes=range(16, 257, 16))
    max_tokens = MAX_SPARSE_KEYS if is_sparse else None
    return dataclasses.replace(capabilities, plans_on_device=has_triton, max_tokens=max_tokens)


@cache
def _announce_host_plans(cause: str) -> None:
    logger.warning("accel plans HOPPER_ATTN's steps on the host: %s", cause)

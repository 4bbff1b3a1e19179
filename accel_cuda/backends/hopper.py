"""`HOPPER_ATTN`: our own kernels for the H100 and H200, for all layouts and all kinds of steps."""

import dataclasses
from functools import cache, cached_property, partial

import torch

from accel import AttentionSpec
from accel.plugin import (
    HALF_DTYPES,
    BatchDescriptor,
    Capabilities,
    DenseKernel,
    Feature,
    Machine,
    MaskKind,
)
from accel_cuda.backends.planned import PlannedBackend, has_device_scheduler
from accel_cuda.kernels import cache_write
from accel_cuda.kernels.sm90.latent import support as latent
from accel_cuda.kernels.sm90.latent.launch import LatentLauncher
from accel_cuda.kernels.sm90.launch import Launcher
from accel_cuda.kernels.sm90.quantize import gains_in_8_bits
from accel_cuda.kernels.sm90.traits import MAX_SPARSE_KEYS, KernelTraits


class HopperBackend(PlannedBackend):
    name = "HOPPER_ATTN"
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
        has_triton = has_device_scheduler(machine)
        if spec and latent.serves(spec):
            return latent.capabilities(has_triton)
        is_sparse, is_8_bit = bool(spec and spec.sparse_block), bool(spec and spec.kv_dtype)
        return _adapted(cls.capabilities, has_triton, is_sparse, is_8_bit)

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


@cache
def _adapted(
    capabilities: Capabilities, has_triton: bool, is_sparse: bool, is_8_bit: bool
) -> Capabilities:
    if is_8_bit:  # rows are read in chunks of 16 bytes
        capabilities = dataclasses.replace(capabilities, head_sizes=range(16, 257, 16))
    max_tokens = MAX_SPARSE_KEYS if is_sparse else None
    return dataclasses.replace(capabilities, plans_on_device=has_triton, max_tokens=max_tokens)

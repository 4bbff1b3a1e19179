"""The plans of the backends that run our own CUDA kernels on a work list."""

import logging
from abc import abstractmethod
from functools import cache, cached_property
from typing import Protocol

import torch

from accel import AttentionBackend, Batch, KVCache
from accel.kernels import MAX_DEVICE_SEQUENCES, DeviceRuntime, DeviceWorkList, HostWorkList
from accel.plugin import (
    AttentionImpl,
    AttentionInputs,
    AttentionMetadata,
    BuildError,
    DeviceImpl,
    DeviceMetadata,
    Machine,
    Result,
)
from accel_cuda.kernels import cache_write
from accel_cuda.kernels.work import Work

logger = logging.getLogger("accel")


class StepPlanner(Protocol):
    def on_host(self, metadata: AttentionMetadata) -> Work: ...
    def on_device(self, metadata: DeviceMetadata) -> Work: ...


class StepLauncher(Protocol):
    @property
    def runtime(self) -> DeviceRuntime: ...
    @property
    def planner(self) -> StepPlanner: ...
    def attend(self, work: Work, inputs: AttentionInputs) -> Result: ...


class PlannedBackend(AttentionBackend):
    supports_capture = True

    @cached_property
    @abstractmethod
    def _step_launcher(self) -> StepLauncher:
        """The first use compiles."""

    def build_varlen(self, metadata: AttentionMetadata) -> AttentionImpl:
        return _HostImpl(metadata, self._step_launcher)

    def build_on_device(self, metadata: DeviceMetadata) -> DeviceImpl:
        launcher, sequences = self._step_launcher, metadata.capacity.sequences
        if self.capabilities.plans_on_device and sequences <= MAX_DEVICE_SEQUENCES:
            try:
                return _DeviceImpl(metadata, launcher)
            except BuildError as error:
                _announce_host_plans(self.name, str(error))
        return super().build_on_device(metadata)


def has_device_scheduler(machine: Machine) -> bool:
    """It is written in Triton."""
    triton = machine.package("triton")
    return bool(triton and not triton.fault)


class _HostImpl(AttentionImpl):
    def __init__(self, metadata: AttentionMetadata, launcher: StepLauncher) -> None:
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


class _DeviceImpl(DeviceImpl):
    def __init__(self, metadata: DeviceMetadata, launcher: StepLauncher) -> None:
        self.metadata, self._launcher = metadata, launcher
        self._work = launcher.planner.on_device(metadata)
        assert isinstance(self._work.work_list, DeviceWorkList)
        self._work_list = self._work.work_list

    def refresh(self, batch: Batch | None) -> None:
        self._work_list.refresh(batch)

    def forward(self, inputs: AttentionInputs) -> Result:
        return self._launcher.attend(self._work, inputs)


@cache
def _announce_host_plans(name: str, cause: str) -> None:
    logger.warning("accel plans %s's steps on the host: %s", name, cause)

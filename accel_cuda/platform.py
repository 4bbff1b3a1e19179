import dataclasses
import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import ClassVar

import torch

from accel import AttentionSpec, DeviceCapability
from accel.plugin import (
    BackendClass,
    BatchDescriptor,
    Device,
    Machine,
    Package,
    TorchDevicePlatform,
    machine_reasons,
    register_cache_writer,
    release,
)
from accel_cuda import order
from accel_cuda.backends import cudnn, flash
from accel_cuda.backends.support import BLACKWELL_MAJORS
from accel_cuda.device import cards, nvml, packages, presets
from accel_cuda.kernels import cache_write

KNOWN_BLACKWELLS = ((10, 0), (10, 3), (10, 7), (12, 0), (12, 1))
logger = logging.getLogger("accel")


class CudaPlatform(TorchDevicePlatform):
    name = device_type = "cuda"
    dist_backend = "nccl"
    op_providers: ClassVar[Mapping[str, str]] = {"triton": "accel_cuda.ops"}
    bench_class = "accel_cuda.bench.CudaBench"

    def __init__(self) -> None:
        if not cards.count():
            torch.cuda.init()  # raises, and says what is wrong with the driver
        register_cache_writer("cuda", cache_write.writer_for, cache_write.FEATURES)

    # Devices

    def get_device_count(self) -> int:
        return cards.count()

    def get_device_name(self, device: Device = None) -> str:
        return self._card(device).name

    def get_device_capability(self, device: Device = None) -> DeviceCapability:
        return self._card(device).capability

    def get_device_version(self, device: Device = None) -> str | None:
        self.device_index(device)
        return torch.version.cuda

    def is_fully_connected(self, devices: Iterable[int] | None = None) -> bool:
        indices = self.device_indices(devices)
        return len(indices) <= 1 or nvml.are_linked([cards.card(index) for index in indices])

    def _card(self, device: Device) -> nvml.Card:
        return cards.card(self.device_index(device))

    def get_device_uuid(self, device: Device = None) -> str:
        return self._card(device).uuid

    def device_id_to_physical_device_id(self, device_id: Device) -> int:
        """As `nvidia-smi` numbers them. A slice has its card's."""
        uuid = self._card(device_id).uuid
        for index, card in enumerate(nvml.list_cards() or ()):
            if any(part.uuid[4:] == uuid[4:] for part in (card, *(card.slices or ()))):
                return index
        return super().device_id_to_physical_device_id(device_id)

    def get_device_total_memory(self, device: Device = None) -> int:
        return self._card(device).total_memory

    # Capabilities

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16] * self.has_device_capability(80) + [torch.float16, torch.float32]

    def supports_fp8(self) -> bool:
        return self.has_device_capability(89)

    def is_current_stream_capturing(self) -> bool:
        return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()

    def supports_torch_inductor(self) -> bool:
        capability = self.get_device_capability()
        triton = packages.find("triton", capability)
        return capability >= (7, 0) and triton is not None and not triton.fault

    def has_flash_attn_package(self) -> bool:
        return any(map(self._has_flash, flash.VERSIONS))

    def has_flash_attn_4(self) -> bool:
        return self._has_flash("flash-attn-4")

    def _has_flash(self, name: str) -> bool:
        capability = self.get_device_capability()
        package = packages.find(name, capability)
        if package is None:
            return False
        machine = Machine(
            platform="cuda", device_name="", capability=capability, packages=(package,)
        )
        return not any(machine_reasons(flash.FlashBackend.capabilities_on(machine), machine))

    # Runtime

    def get_omni_ar_worker_cls(self) -> str:
        return "accel_cuda.worker.CudaARWorker"

    # Attention

    @classmethod
    def attention_order(
        cls,
        machine: Machine,
        spec: AttentionSpec | None = None,
        shape: BatchDescriptor | None = None,
    ) -> Sequence[BackendClass]:
        return order.attention_order(machine, spec, shape)

    @classmethod
    def described_machines(cls) -> Mapping[str, Machine]:
        return dict(presets.MACHINES)

    @classmethod
    def described_packages(cls) -> Mapping[str, Package]:
        return dict(presets.PACKAGES)

    def get_machine(self, device: Device = None) -> Machine:
        machine = super().get_machine(device)
        found = _packages_for(self.get_device_capability(device))
        return dataclasses.replace(machine, packages=(*machine.packages, *found))


@cache
def _packages_for(capability: DeviceCapability) -> tuple[Package, ...]:
    """Cached, so each notice is given once."""
    found = packages.installed(capability)
    if capability.major not in BLACKWELL_MAJORS:
        return found
    if capability not in KNOWN_BLACKWELLS:
        logger.warning(
            "accel does not know compute capability %s; it is taken as Blackwell", capability
        )
    for package in found:
        if package.name == "cudnn" and () < release(package.version) < release(
            cudnn.BLACKWELL_SINCE
        ):
            logger.warning(
                "cuDNN %s has no attention for Blackwell; CUDNN_ATTN needs %s or later",
                package.version,
                cudnn.BLACKWELL_SINCE,
            )
    return found

"""The platform for Apple's GPUs: one device, which shares the host's memory."""

from collections.abc import Mapping, Sequence
from platform import mac_ver

import psutil
import torch

from accel import AttentionSpec, PlatformError
from accel.plugin import (
    BackendClass,
    BatchDescriptor,
    Device,
    DeviceEvent,
    HostReferenceBackend,
    Machine,
    SdpaBackend,
    TorchDevicePlatform,
    disable_pinning,
)


class MpsPlatform(TorchDevicePlatform):
    name = device_type = "mps"
    dist_backend = "gloo"  # on the CPU

    def __init__(self) -> None:
        if not torch.backends.mps.is_available():
            torch.empty(1, device=self.device_type)  # raises, and says which macOS it needs
            raise PlatformError("Metal reports no GPU")
        disable_pinning(self.device_type, non_blocking=False)  # it shares the host's memory

    # Devices

    def set_device(self, device: Device) -> None:
        self.device_index(device)

    def current_device_index(self) -> int:
        return 0

    def get_device_count(self) -> int:
        return 1

    def get_device_name(self, device: Device = None) -> str:
        self.device_index(device)
        return torch.backends.mps.get_name()

    def get_device_version(self, device: Device = None) -> str | None:
        """That of macOS, which brings Metal."""
        self.device_index(device)
        return mac_ver()[0] or None

    def num_compute_units(self, device: Device = None) -> int:
        self.device_index(device)
        return torch.backends.mps.get_core_count()

    def is_integrated_gpu(self, device: Device = None) -> bool:
        self.device_index(device)
        return True

    # Memory and order

    def get_device_memory(self, device: Device = None) -> tuple[int, int]:
        """The total is what Metal advises. No more of it is free than the host has."""
        total = torch.mps.recommended_max_memory()
        unused = max(total - self.memory_reserved(device), 0)
        return min(unused, psutil.virtual_memory().available), total

    def get_current_memory_usage(self, device: Device = None) -> int:
        self.device_index(device)
        return torch.mps.current_allocated_memory()

    def memory_reserved(self, device: Device = None) -> int:
        self.device_index(device)
        return torch.mps.driver_allocated_memory()

    def synchronize(self, device: Device = None) -> None:
        self.device_index(device)
        torch.mps.synchronize()

    def record_device_event(self, device: Device = None) -> DeviceEvent:
        self.device_index(device)
        event = torch.mps.Event()
        event.record()
        return event

    # Capabilities

    def supports_float64(self) -> bool:
        return False

    def is_pin_memory_available(self) -> bool:
        return False

    # Attention

    @classmethod
    def attention_order(
        cls,
        machine: Machine,
        spec: AttentionSpec | None = None,
        shape: BatchDescriptor | None = None,
    ) -> Sequence[BackendClass]:
        return SdpaBackend, HostReferenceBackend

    @classmethod
    def described_machines(cls) -> Mapping[str, Machine]:
        return {"apple-m4": Machine(platform=cls.name, device_name="Apple M4")}

"""The Ascend platform."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from itertools import permutations
from typing import ClassVar

import torch

from accel import AttentionSpec, DeviceCapability, OmniPlatform, PlatformError
from accel.plugin import (
    BackendClass,
    BatchDescriptor,
    Device,
    DeviceEvent,
    Layout,
    Machine,
    Package,
)
from accel_npu.backends.atb import AtbBackend
from accel_npu.backends.fallback import AscendReferenceBackend, AscendSdpaBackend
from accel_npu.backends.fia import FiaBackend
from accel_npu.backends.fusion import FusionBackend
from accel_npu.device import nodes, vendor
from accel_npu.device.machine import UNKNOWN_CANN, chip_family, described, packages

logger = logging.getLogger("accel")


class NpuPlatform(OmniPlatform):
    name = "npu"
    dist_backend = "hccl"
    op_providers: ClassVar[Mapping[str, str]] = {"ascend": "accel_npu.ops"}

    def __init__(self) -> None:
        library = vendor.torch_npu()
        self._npu = library.npu
        if not self._npu.device_count():
            raise PlatformError(
                f"CANN reports no device; check `npu-smi info` and {nodes.VISIBLE_DEVICES}"
            )
        self._cann = vendor.cann_version()
        self._packages = (
            Package("torch-npu", str(library.__version__)),
            *packages(self._cann, vendor.atb_fault()),
        )
        if self._cann == UNKNOWN_CANN:
            logger.warning(
                "the CANN version is not known, so accel assumes one before 8.3 and passes over "
                "ASCEND_FIA; point ASCEND_HOME_PATH at the CANN installation"
            )

    # Devices

    def get_torch_device(self, device: Device = None) -> torch.device:
        return torch.device("npu", self.device_index(device))

    def set_device(self, device: Device) -> None:
        self._npu.set_device(self.device_index(device))

    def get_device_count(self) -> int:
        return int(self._npu.device_count())

    def get_device_name(self, device: Device = None) -> str:
        return str(self._npu.get_device_name(self._any_index(device)))

    def get_chip_family(self, device: Device = None) -> str | None:
        """`A2`, `A3`, `A5` or `310P`; `None` for any other chip."""
        return chip_family(self.get_device_name(device))

    def get_device_capability(self, device: Device = None) -> DeviceCapability | None:
        self._any_index(device)
        return None

    def get_device_version(self, device: Device = None) -> str | None:
        """CANN's version, or `None` if it is not known."""
        self._any_index(device)
        return None if self._cann == UNKNOWN_CANN else self._cann

    def is_fully_connected(self, devices: Iterable[int] | None = None) -> bool:
        pairs = permutations(self.device_indices(devices), 2)
        return all(self._npu.can_device_access_peer(*pair) for pair in pairs)

    # Memory and order

    def get_device_memory(self, device: Device = None) -> tuple[int, int]:
        free, total = self._npu.mem_get_info(self.device_index(device))
        return int(free), int(total)

    def empty_cache(self) -> None:
        self._npu.empty_cache()

    def synchronize(self, device: Device = None) -> None:
        self._npu.synchronize(self.device_index(device))

    def record_device_event(self, device: Device = None) -> DeviceEvent:
        event = self._npu.Event()
        event.record(self._npu.current_stream(self.device_index(device)))
        return event

    # Capabilities

    def supports_torch_inductor(self) -> bool:
        """It would need the vendor's own Triton, which torch-npu does not bring."""
        return False

    def supports_float64(self) -> bool:
        return False

    # Attention

    @classmethod
    def attention_order(
        cls,
        machine: Machine,
        spec: AttentionSpec | None = None,
        descriptor: BatchDescriptor | None = None,
    ) -> Sequence[BackendClass]:
        fused: tuple[BackendClass, ...]
        if spec is None or spec.is_causal or spec.layout is Layout.PAGED:
            fused = FiaBackend, AtbBackend, FusionBackend
        else:  # users report wrong results from FIA when it has neither a mask nor a table
            fused = FusionBackend, FiaBackend, AtbBackend
        return *fused, AscendSdpaBackend, AscendReferenceBackend

    @classmethod
    def described_machines(cls) -> Mapping[str, Machine]:
        return {"ascend-a2": described("Ascend910B3"), "ascend-a3": described("Ascend910_9391")}

    # Runtime

    def get_omni_ar_worker_cls(self) -> str:
        return "accel_npu.worker.NpuARWorker"

    def kernel_packages(self) -> tuple[Package, ...]:
        return self._packages

    def current_device_index(self) -> int:
        return int(self._npu.current_device())

    def _any_index(self, device: Device) -> int:
        """For facts that all devices share. Asking which is current would start the runtime."""
        return 0 if device is None else self.device_index(device)

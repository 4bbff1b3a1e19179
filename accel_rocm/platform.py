"""The ROCm platform. Its tensors say `cuda`, and torch's queries for it are in `torch.cuda`."""

import os
from collections.abc import Mapping, Sequence

import torch

import accel_rocm
from accel import AttentionSpec, PlatformError
from accel.kernels import probe_triton
from accel.plugin import (
    BackendClass,
    BatchDescriptor,
    Device,
    Machine,
    Package,
    TorchDevicePlatform,
    listed_index,
)
from accel_rocm.triton import RocmTritonBackend, arch_of

PRESETS = {"mi300x": "AMD Instinct MI300X", "mi355x": "AMD Instinct MI355X"}


class RocmPlatform(TorchDevicePlatform):
    """It has no compute capability: torch's, 9.4 for an MI300, would pass for Hopper's."""

    name = "rocm"
    device_type = accel_rocm.DEVICE_TYPE
    dist_backend = "nccl"  # RCCL goes by that name

    def __init__(self) -> None:
        node = accel_rocm.DRIVER_NODE
        if node.exists() and not os.access(node, os.R_OK | os.W_OK):
            raise PlatformError(f"this user may not open {node}; join its group, usually `render`")
        if not torch.cuda.device_count():
            torch.cuda.init()  # raises, and says what is wrong with the driver
            raise PlatformError("HIP reports no device; check `rocminfo`")

    def get_device_version(self, device: Device = None) -> str | None:
        self.device_index(device)
        return torch.version.hip

    def set_device_control_env_var(self, devices: str | int | None) -> None:
        """Libraries read either of two variables, which must therefore agree."""
        super().set_device_control_env_var(devices)
        os.environ[accel_rocm.CUDA_VISIBLE_DEVICES] = os.environ[accel_rocm.VISIBLE_DEVICES]

    def unset_device_control_env_var(self) -> None:
        super().unset_device_control_env_var()
        os.environ.pop(accel_rocm.CUDA_VISIBLE_DEVICES, None)

    def device_id_to_physical_device_id(self, device_id: Device) -> int:
        index = listed_index(accel_rocm.hip_variable(), self.device_index(device_id))
        return listed_index(accel_rocm.ROCR_VISIBLE_DEVICES, index)

    def supports_fp8(self) -> bool:
        return arch_of(self.device_index(None)).startswith(("gfx94", "gfx95", "gfx12"))

    def is_fp8_fnuz(self) -> bool:
        return arch_of(self.device_index(None)).startswith("gfx94")

    def supports_torch_inductor(self) -> bool:
        return any(not package.fault for package in self.kernel_packages())

    def kernel_packages(self) -> tuple[Package, ...]:
        return tuple(filter(None, [probe_triton("amd")]))

    @classmethod
    def attention_order(
        cls,
        machine: Machine,
        spec: AttentionSpec | None = None,
        shape: BatchDescriptor | None = None,
    ) -> Sequence[BackendClass]:
        return RocmTritonBackend, *super().attention_order(machine, spec, shape)

    @classmethod
    def described_machines(cls) -> Mapping[str, Machine]:
        return {key: Machine(platform=cls.name, device_name=name) for key, name in PRESETS.items()}

    @classmethod
    def described_packages(cls) -> Mapping[str, Package]:
        return {"triton": Package("triton", "3.6.0")}

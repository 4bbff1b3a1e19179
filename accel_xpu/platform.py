"""The platform for Intel GPUs."""

import os
from collections.abc import Mapping, Sequence

import torch

import accel_xpu
from accel import AttentionSpec, PlatformError
from accel.kernels import probe_triton
from accel.plugin import (
    BackendClass,
    BatchDescriptor,
    Device,
    GuardedSdpaBackend,
    HostReferenceBackend,
    Machine,
    Package,
    TorchDevicePlatform,
)
from accel_xpu.triton import XpuTritonBackend


class XpuPlatform(TorchDevicePlatform):
    name = device_type = "xpu"
    dist_backend = "xccl"
    compute_units_field = "max_compute_units"

    def __init__(self) -> None:
        if torch.xpu.device_count():
            return
        for node in accel_xpu.gpu_nodes():
            if not os.access(node, os.R_OK | os.W_OK):
                raise PlatformError(
                    f"this user may not open {node}; join its group, usually `render`"
                )
        raise PlatformError(
            "an Intel GPU is present, but Level Zero lists none; torch may not support this "
            "model, or Intel's compute runtime (libze-intel-gpu1) is not installed"
        )

    def get_device_version(self, device: Device = None) -> str | None:
        self.device_index(device)
        return torch.version.xpu

    def supports_float64(self) -> bool:
        return bool(torch.xpu.get_device_properties(self.device_index(None)).has_fp64)

    def supports_torch_inductor(self) -> bool:
        return any(not package.fault for package in self.kernel_packages())

    def kernel_packages(self) -> tuple[Package, ...]:
        return tuple(filter(None, [probe_triton("intel")]))

    @classmethod
    def attention_order(
        cls,
        machine: Machine,
        spec: AttentionSpec | None = None,
        shape: BatchDescriptor | None = None,
    ) -> Sequence[BackendClass]:
        """`REFERENCE` runs on the host, since some of the cards have no float64."""
        return XpuTritonBackend, GuardedSdpaBackend, HostReferenceBackend

    @classmethod
    def described_machines(cls) -> Mapping[str, Machine]:
        name = "Intel(R) Arc(TM) B580 Graphics"
        return {"arc-b580": Machine(platform=cls.name, device_name=name)}

    @classmethod
    def described_packages(cls) -> Mapping[str, Package]:
        return {"triton": Package("triton", "3.6.0")}

import platform
from collections.abc import Sequence
from functools import cache
from pathlib import Path

import torch

from accel.attn.backends.reference import ReferenceBackend
from accel.attn.descriptor import BatchDescriptor
from accel.attn.dispatch.select import BackendClass
from accel.attn.spec import AttentionSpec
from accel.cpu.compiler import compiler_package, has_amx
from accel.cpu.native import CpuAttnBackend
from accel.cpu.sdpa import CpuSdpaBackend
from accel.machine import Machine, Package
from accel.platform.base import Device, DeviceEvent, OmniPlatform
from accel.utils.host import host_memory

AMX_QUERIES = 128  # from here, products outweigh the copy that torch needs to use the matrix unit


class CpuPlatform(OmniPlatform):
    name = "cpu"
    dist_backend = "gloo"
    bench_class = "accel.bench.cpu.CpuBench"

    @classmethod
    def attention_order(
        cls,
        machine: Machine,
        spec: AttentionSpec | None = None,
        shape: BatchDescriptor | None = None,
    ) -> Sequence[BackendClass]:
        is_long = shape is not None and shape.max_query_len >= AMX_QUERIES
        if is_long and spec is not None and spec.dtype is torch.bfloat16 and has_amx():
            return CpuSdpaBackend, CpuAttnBackend, ReferenceBackend
        return CpuAttnBackend, CpuSdpaBackend, ReferenceBackend

    def kernel_packages(self) -> tuple[Package, ...]:
        return (compiler,) if (compiler := compiler_package()) else ()

    def get_torch_device(self, device: Device = None) -> torch.device:
        self.device_index(device)
        return torch.device("cpu")

    def set_device(self, device: Device) -> None:
        self.device_index(device)

    def get_device_count(self) -> int:
        return 1

    def get_device_name(self, device: Device = None) -> str:
        self.device_index(device)
        return _processor_name()

    def num_compute_units(self, device: Device = None) -> int:
        """The threads that torch runs."""
        self.device_index(device)
        return torch.get_num_threads()

    def get_device_memory(self, device: Device = None) -> tuple[int, int]:
        self.device_index(device)
        return host_memory()

    def empty_cache(self) -> None:
        """torch keeps no freed memory on the CPU."""

    def synchronize(self, device: Device = None) -> None:
        self.device_index(device)

    def record_device_event(self, device: Device = None) -> DeviceEvent:
        self.device_index(device)
        return torch.cpu.Event()


@cache
def _processor_name() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, "") or platform.processor() or platform.machine()

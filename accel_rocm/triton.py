"""`TRITON_ATTN` on AMD's GPUs."""

from functools import cache

import torch

from accel.kernels import DeviceRuntime, Target, TritonBackend

SHARED_KIB = {"gfx950": 160}
USUAL_SHARED_KIB = 64
MATRIX_CORES = ("gfx908", "gfx90a", "gfx94", "gfx95", "gfx11", "gfx12")
MAX_STAGES = 2  # Triton's own default for AMD; each further stage is another copy in LDS


class HipRuntime(DeviceRuntime):
    def current_stream(self) -> int:
        return int(torch.cuda.current_stream(self.device).cuda_stream)


class RocmTritonBackend(TritonBackend):
    def device_runtime(self) -> DeviceRuntime:
        return _runtime_for(self.device)


def arch_of(device: torch.device | int) -> str:
    """Such as `gfx942`, without the features that follow it."""
    return torch.cuda.get_device_properties(device).gcnArchName.partition(":")[0]


def target_for(arch: str, compute_units: int) -> Target:
    return Target(
        backend="hip",
        arch=arch,
        warp_size=64 if arch.startswith("gfx9") else 32,
        sms=compute_units,
        shared_bytes=SHARED_KIB.get(arch, USUAL_SHARED_KIB) << 10,
        has_tensor_cores=arch.startswith(MATRIX_CORES),
        max_stages=MAX_STAGES,
    )


@cache
def _runtime_for(device: torch.device) -> HipRuntime:
    units = torch.cuda.get_device_properties(device).multi_processor_count
    return HipRuntime(device, target_for(arch_of(device), units))

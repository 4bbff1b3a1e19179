"""`TRITON_ATTN` on Intel's GPUs."""

import importlib
from functools import cache
from typing import Any

import torch

from accel.kernels import DeviceRuntime, Target, TritonBackend
from accel.plugin import compiling

USUAL_SHARED_BYTES = 64 << 10  # every Xe GPU has as much, and older torch does not say
MAX_STAGES = 2  # the default of Intel's Triton


class _Arch(dict[str, Any]):
    """Intel's Triton names a chip by a dict of its properties, and our caches need a key."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(repr(self))


class XpuRuntime(DeviceRuntime):
    def current_stream(self) -> int:
        return int(torch.xpu.current_stream(self.device).sycl_queue)

    def stream_of(self, handle: int) -> Any:
        return torch.xpu.get_stream_from_external(handle, self.device)


class XpuTritonBackend(TritonBackend):
    def device_runtime(self) -> DeviceRuntime:
        return _runtime_for(self.device)


@cache
def _runtime_for(device: torch.device) -> XpuRuntime:
    # Triton compiles a helper of its own to learn the chip's name.
    with torch.xpu.device(device), compiling("Triton's driver for Intel GPUs"):
        chip = importlib.import_module("triton.runtime").driver.active.get_current_target()
    facts = torch.xpu.get_device_properties(device)
    target = Target(
        backend=chip.backend,
        arch=_Arch(chip.arch),
        warp_size=chip.warp_size,
        sms=facts.gpu_subslice_count,
        shared_bytes=getattr(facts, "local_mem_size", USUAL_SHARED_BYTES),
        has_tensor_cores=facts.has_subgroup_matrix_multiply_accumulate,
        max_stages=MAX_STAGES,
    )
    return XpuRuntime(device, target)

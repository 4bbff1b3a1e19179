"""An NVIDIA card, as the core's scheduler and Triton kernels see it."""

from collections.abc import Callable
from functools import cache

import numpy as np
import torch

from accel.kernels import DeviceRuntime, Target
from accel.plugin import Ints
from accel_cuda.jit import driver, runtime

UNPINNED_INTS = 1 << 14  # CUDA copies up to 64 KiB of ordinary memory without waiting
# These describe a card that is not here. A real one says what it has.
SHARED_KIB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 107: 227, 110: 227}
USUAL_SHARED_KIB = 99
DESCRIBED_SMS = 8


class CudaRuntime(DeviceRuntime):
    def __init__(self, device: torch.device, target: Target) -> None:
        super().__init__(device, target)
        self._index = device.index

    def current_stream(self) -> int:
        return runtime.current_stream(self._index)

    def is_capturing(self) -> bool:
        return runtime.is_capturing()

    def is_current(self) -> bool:
        return runtime.current_device() == self._index

    def upload(
        self, fill: Callable[[Ints], None], count: int, tensor: torch.Tensor, stream: int
    ) -> None:
        if count <= UNPINNED_INTS and self.is_current():
            fill(values := np.empty(count, np.int32))
            driver.copy_to_device(tensor.data_ptr(), values, stream)
        else:
            super().upload(fill, count, tensor, stream)


@cache
def runtime_for(device: torch.device) -> CudaRuntime:
    card = torch.cuda.get_device_properties(device)
    target = described_target((card.major, card.minor))._replace(
        sms=card.multi_processor_count,
        shared_bytes=card.shared_memory_per_block_optin,  # type: ignore[attr-defined]
    )
    return CudaRuntime(device, target)


def described_target(capability: tuple[int, int]) -> Target:
    major, minor = capability
    arch = 10 * major + minor
    shared_bytes = SHARED_KIB.get(arch, USUAL_SHARED_KIB) << 10
    return Target("cuda", arch, 32, DESCRIBED_SMS, shared_bytes, major >= 8, major in (9, 10, 11))

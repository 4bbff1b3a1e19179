"""`TRITON_ATTN` on NVIDIA's cards."""

import dataclasses

from accel.kernels import DeviceRuntime, InterpreterRuntime
from accel.kernels import TritonBackend as AnyTritonBackend
from accel_cuda.kernels.device_runtime import described_target, runtime_for


class TritonBackend(AnyTritonBackend):
    capabilities = dataclasses.replace(AnyTritonBackend.capabilities, capabilities=("7.5+",))

    def device_runtime(self) -> DeviceRuntime:
        if self.device.type == "cuda":
            return runtime_for(self.device)
        return InterpreterRuntime(self.device, described_target(self.machine.capability or (9, 0)))

"""What the adapters of variable-length CUDA kernels share."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from accel.plugin import VarlenBackend

MAX_GRID = 65535  # the second and third axes of a CUDA grid, where kernels put heads and sequences


class CudaVarlenBackend(VarlenBackend):
    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def device_guard(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

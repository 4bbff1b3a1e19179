"""What the adapters of variable-length CUDA kernels share."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from accel.plugin import Ints, VarlenBackend, cdiv, padded_table, to_device

MAX_GRID = 65535  # the second and third axes of a CUDA grid, where kernels put heads and sequences


class CudaVarlenBackend(VarlenBackend):
    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def device_guard(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def int32(self, values: Ints) -> torch.Tensor:
        return to_device(values.astype(np.int32), self.device)

    def page_table(self, page_ids: Ints, kv_lens: Ints) -> torch.Tensor:
        return to_device(padded_table(page_ids, cdiv(kv_lens, self.page_size)), self.device)

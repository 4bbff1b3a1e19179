"""What the adapters of variable-length CUDA kernels share."""

import dataclasses
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from accel.plugin import AttentionInputs, DenseKernel, Result, VarlenBackend

MAX_GRID = 65535  # the second and third axes of a CUDA grid, where kernels put heads and sequences


class CudaVarlenBackend(VarlenBackend):
    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def device_guard(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def call(self, kernel: DenseKernel, inputs: AttentionInputs) -> Result:
        """A kernel reads an 8-bit cache as it is stored. The scales go on `q` and on the output.

        The libraries take a scale from the host, once for all heads. Ours may change on the device.
        """
        if (cache := inputs.cache) is None or cache.key_scale is None:
            return super().call(kernel, inputs)
        scaled = self._times(inputs.q, cache.key_scale)
        out, lse = super().call(kernel, dataclasses.replace(inputs, q=scaled, out=None))
        return self._times(out, cache.value_scale), lse

    def _times(self, rows: torch.Tensor, scale: Any) -> torch.Tensor:
        """Multiplied in float32, and rounded once."""
        groups = rows.unflatten(1, (self.spec.num_kv_heads, -1))
        product = rows.new_empty(groups.shape)
        return torch.mul(groups, scale.detach().reshape(-1, 1, 1), out=product).flatten(1, 2)

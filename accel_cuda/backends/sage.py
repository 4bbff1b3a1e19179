"""`SAGE_ATTN` and `SAGE_ATTN_3`: dense attention on quantised inputs, so only by name."""

import dataclasses
import importlib
import math
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F

from accel.plugin import HALF_DTYPES, AttentionInputs, Capabilities, DenseKernel, Layout, Result
from accel_cuda.backends.support import MultiArchBackend, on_cards
from accel_cuda.backends.varlen import MAX_GRID, CudaVarlenBackend

# No feature: the functions take any keyword, and ignore those that they do not know.
VERSION_2 = Capabilities(
    packages=("sageattention",),
    layouts=(Layout.DENSE,),
    dtypes=HALF_DTYPES,
    head_sizes=range(8, 129, 8),
    max_heads=MAX_GRID,
    by_name_only=True,
)
VERSION_3 = dataclasses.replace(VERSION_2, packages=("sageattn3",), head_sizes=(64, 128))


class SageBackend(MultiArchBackend, CudaVarlenBackend):
    """Versions 1 and 2, which share a function."""

    name = "SAGE_ATTN"
    support: ClassVar[tuple[Capabilities, ...]] = (
        on_cards(VERSION_2, "8.0", "8.6", "8.9", "9.0", "12.0", "12.1"),
    )
    builds_in_first_call = True
    max_sequences = MAX_GRID

    def dense_kernel(self, queries: int, keys: int) -> DenseKernel:
        is_causal = self.spec.is_causal and queries > 1
        return partial(self._kernel, is_causal, keys - queries if is_causal else 0)

    def _kernel(self, is_causal: bool, missing: int, inputs: AttentionInputs) -> Result:
        q, k, v = inputs.q, inputs.k, inputs.v
        if missing:  # the causal mask is right only for as many queries as keys
            q = torch.cat([q[:, :1].expand(-1, missing, -1, -1), q], 1)
        # Versions 1 and 3 subtract the keys' mean in place.
        return self._sage(q, k.clone(), v, is_causal)[:, missing:], None

    def _sage(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, is_causal: bool
    ) -> torch.Tensor:
        size = self.spec.head_size
        if size % 64:
            q, k, v = (F.pad(x, (0, -size % 64)).contiguous() for x in (q, k, v))
        function = importlib.import_module("sageattention").sageattn
        out = function(q, k, v, tensor_layout="NHD", is_causal=is_causal, sm_scale=self.spec.scale)
        return out[..., :size]


class Sage3Backend(SageBackend):
    name = "SAGE_ATTN_3"
    support = (on_cards(VERSION_3, "12.0", "12.1"),)

    def _sage(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, is_causal: bool
    ) -> torch.Tensor:
        # It has no scale of its own, and no grouped heads.
        factor = self.spec.scale * math.sqrt(self.spec.head_size)
        if not math.isclose(factor, 1):
            q = q * factor
        if self.spec.group_size > 1:
            k, v = (x.repeat_interleave(self.spec.group_size, 2) for x in (k, v))
        function = importlib.import_module("sageattn3").sageattn3_blackwell
        return function(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=is_causal).transpose(
            1, 2
        )

"""`SAGE_ATTN` and `SAGE_ATTN_3`: dense attention on quantised inputs, so only by name."""

import dataclasses
import importlib
import math
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from accel.attn.limits import HALF_DTYPES, Feature, Limits
from accel.attn.tensors import Result

from accel.attn.spec import Layout
from accel_cuda.adapter.launch import Kernel
from accel_cuda.adapter.support import CardBackend, on_cards
from accel_cuda.adapter.varlen import MAX_GRID, VarlenBackend

LIMITS = Limits(
    packages=("sageattention",),
    layouts=(Layout.DENSE,),
    dtypes=HALF_DTYPES,
    head_sizes=range(8, 129, 8),
    max_heads=MAX_GRID,
    # The functions take any keyword, and ignore those that they do not know.
    lacks=(
        Feature.WINDOW,
        Feature.SINKS,
        Feature.LSE,
        Feature.SOFTCAP,
        Feature.MASK,
        Feature.GRADIENTS,
        Feature.OTHER_VALUE_SIZE,
        Feature.NONPOSITIVE_SCALE,
    ),
    by_name_only=True,
)
LIMITS_3 = dataclasses.replace(LIMITS, packages=("sageattn3",), head_sizes=(64, 128))


class SageBackend(CardBackend, VarlenBackend):
    """Versions 1 and 2, which share a function."""

    name = "SAGE_ATTN"
    support: ClassVar[tuple[Limits, ...]] = (
        on_cards(LIMITS, "8.0", "8.6", "8.9", "9.0", "12.0", "12.1"),
    )
    builds_in_first_call = True
    max_sequences = MAX_GRID

    def _dense_kernel(self, batch: int, queries: int, keys: int) -> Kernel:
        is_causal = self.spec.is_causal and queries > 1
        return partial(self._attend, is_causal, keys - queries if is_causal else 0)

    def _attend(
        self,
        is_causal: bool,
        missing: int,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        out: torch.Tensor | None,
    ) -> Result:
        if missing:  # the causal mask is right only for as many queries as keys
            q = torch.cat([q[:, :1].expand(-1, missing, -1, -1), q], 1)
        # Versions 1 and 3 subtract the keys' mean in place.
        return self._call(q, k.clone(), v, is_causal)[:, missing:], None

    def _call(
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
    support = (on_cards(LIMITS_3, "12.0", "12.1"),)

    def _call(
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

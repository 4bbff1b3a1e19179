"""TRITON_ATTN: our own kernels, for every layout and option, on any card that Triton serves."""

from functools import cached_property
from typing import TYPE_CHECKING

import torch
from accel.attn.kernel import DenseCall, Launch
from accel.attn.limits import HALF_DTYPES, Feature, Limits
from accel.attn.shape import Shape
from accel.attn.step import Step

from accel.attn.backend import AttentionBackend
from accel_cuda.kernels.triton.tiles import Chip

if TYPE_CHECKING:
    from accel_cuda.kernels.triton.variants import Variants


class TritonBackend(AttentionBackend):
    name = "TRITON_ATTN"
    limits = Limits(
        packages=("triton",),
        capabilities=("7.5+",),
        dtypes=(*HALF_DTYPES, torch.float32),
        head_sizes=range(1, 513),
        lacks=(Feature.GRADIENTS,),
    )
    supports_capture = True

    def warm_up(self) -> None:
        self._variants.build_all()

    def _bind(self, shape: Shape) -> DenseCall:
        from accel_cuda.kernels.triton.dense import DenseAttention

        return DenseAttention(self._variants, shape)

    def _prepare(self, step: Step) -> Launch:
        from accel_cuda.kernels.triton.ragged import RaggedLaunch

        return RaggedLaunch(self._variants, step)

    @cached_property
    def _variants(self) -> "Variants":
        from accel_cuda.kernels.triton.variants import Variants

        chip = Chip.of(self.device, self._machine)
        return Variants(self.spec, self.block_size, self.device, chip)

"""`HOPPER_ATTN`: our own kernels for the H100 and H200, for all layouts and all kinds of steps."""

from functools import partial

import torch
from accel.attn.kernel import DenseCall, Launch
from accel.attn.limits import HALF_DTYPES, Feature, Limits
from accel.attn.shape import MaskKind, Shape
from accel.attn.step import Step
from accel.attn.tensors import Result

from accel.attn.backend import AttentionBackend
from accel.attn.cache import KVCache, apart_from
from accel.attn.spec import AttentionSpec
from accel.machine import Machine
from accel_cuda.kernels.hopper.launch import Kernels
from accel_cuda.kernels.hopper.variant import Variant
from accel_cuda.kernels.hopper.work import dense_work, listed_work


class HopperBackend(AttentionBackend):
    name = "HOPPER_ATTN"
    supports_capture = True
    limits = Limits(
        packages=("nvrtc",),
        capabilities=("9.0",),
        dtypes=HALF_DTYPES,
        head_sizes=range(8, 257, 8),
        max_group_size=128,
        block_size_multiple=8,
        lacks=(
            Feature.GENERAL_MASK,
            Feature.GRADIENTS,
            Feature.NONPOSITIVE_SCALE,
            Feature.ODD_CACHE,
        ),
    )

    def __init__(self, spec: AttentionSpec, device: torch.device, machine: Machine) -> None:
        super().__init__(spec, device, machine)
        self._compiled: dict[bool, Kernels] = {}

    def _kernels(self, masked: bool = False) -> Kernels:
        if masked not in self._compiled:
            variant = Variant.of(self.spec, self.block_size, masked)
            self._compiled[masked] = Kernels(self.spec, variant, self.device)
        return self._compiled[masked]

    def _bind(self, shape: Shape) -> DenseCall:
        kernels = self._kernels(shape.mask is not MaskKind.NONE)
        return partial(kernels.attend, dense_work(self.spec, kernels.geometry, shape))

    def _prepare(self, step: Step) -> Launch:
        return _HopperLaunch(step, self._kernels())


class _HopperLaunch(Launch):
    def __init__(self, step: Step, kernels: Kernels) -> None:
        self.step, self._kernels = step, kernels
        self._work = listed_work(step, kernels.geometry, kernels.variant)
        assert self._work.listed
        self._listed = self._work.listed

    def update(self, step: Step) -> None:
        self._listed.update(step)
        self.step = step

    def write(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        self._kernels.write(self._listed, cache, *apart_from(cache, k, v))

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> Result:
        return self._kernels.attend(self._work, q, k, v, None, sinks, out)

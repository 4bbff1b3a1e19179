"""`HOPPER_ATTN`: our own kernels for the H100 and H200, for all layouts and all kinds of steps."""

from functools import cached_property, partial

import torch

from accel.attn.backend import AttentionBackend
from accel.attn.cache import KVCache, apart_from
from accel.attn.kernel import DenseCall, Launch
from accel.attn.limits import HALF_DTYPES, Feature, Limits
from accel.attn.shape import MaskKind, Shape
from accel.attn.spec import AttentionSpec
from accel.attn.step import Step
from accel.attn.tensors import Result
from accel.machine import Machine
from accel_cuda.jit import runtime
from accel_cuda.kernels import cache_write
from accel_cuda.kernels.sm90.launch import Launcher
from accel_cuda.kernels.sm90.traits import KernelTraits
from accel_cuda.kernels.sm90.work import dense_work, planned_work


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
        self._launchers: dict[bool, Launcher] = {}

    def _launcher(self, masked: bool = False) -> Launcher:
        if masked not in self._launchers:
            spec, device = self.spec, self.device
            traits = KernelTraits.of(spec, self.block_size, masked)
            if traits.paged:  # so that a first write, perhaps in a capture, compiles nothing
                sizes = self.block_size, spec.head_size, spec.value_head_size
                cache_write.load(device.index, spec.dtype.itemsize, *sizes)
            self._launchers[masked] = Launcher(spec, traits, device)
        return self._launchers[masked]

    def _bind(self, shape: Shape) -> DenseCall:
        launcher = self._launcher(shape.mask is not MaskKind.NONE)
        return partial(launcher.attend, dense_work(self.spec, launcher.traits, launcher.sms, shape))

    def _prepare(self, step: Step) -> Launch:
        return _HopperLaunch(step, self._launcher())


class _HopperLaunch(Launch):
    def __init__(self, step: Step, launcher: Launcher) -> None:
        self.step, self._launcher = step, launcher
        self._work = planned_work(step, launcher.traits, launcher.sms)
        assert self._work.work_list
        self._work_list = self._work.work_list

    @cached_property
    def _slots(self) -> torch.Tensor:
        return self._work_list.buffer[self._work_list.slots_at : self._work_list.blocks_at]

    def update(self, step: Step) -> None:
        self._work_list.update(step)
        self.step = step

    def write(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        if runtime.current_device() != (index := self.step.device.index):
            with torch.cuda.device(index):
                return self.write(k, v, cache)
        self._work_list.use_on(runtime.current_stream(index))
        k, v = apart_from(cache, k, v)
        return cache_write.write(cache, k, v, self._slots)

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> Result:
        return self._launcher.attend(self._work, q, k, v, None, sinks, out)

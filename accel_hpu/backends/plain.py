"""The core's two backends, fitted to Gaudi."""

from typing import Any

import torch

from accel.attn.kernel import DenseCall, Launch
from accel.attn.portable import PortableBackend
from accel.attn.reference import ReferenceBackend
from accel.attn.shape import Shape
from accel.attn.spec import AttentionSpec
from accel.attn.step import Step
from accel.attn.tensors import Result
from accel.machine import Machine

BLOCK_SIZE = 128


class HpuSdpa(PortableBackend):
    def __init__(self, spec: AttentionSpec, device: torch.device, machine: Machine) -> None:
        super().__init__(spec, device, machine)
        self.block_size = spec.block_size or BLOCK_SIZE


class HostReference(ReferenceBackend):
    """The card has no float64, so the arithmetic is done on the host."""

    def __init__(self, spec: AttentionSpec, device: torch.device, machine: Machine) -> None:
        super().__init__(spec, device, machine)
        self.block_size = spec.block_size or BLOCK_SIZE

    def _bind(self, shape: Shape) -> DenseCall:
        return self._on_host(super()._bind(shape))

    def _prepare(self, step: Step) -> Launch:
        launch = super()._prepare(step)
        vars(launch)["attend"] = self._on_host(launch.attend)
        return launch

    def _on_host(self, attend: Any) -> Any:
        def call(*tensors: torch.Tensor | None) -> Result:
            out, lse = attend(*(None if x is None else x.cpu() for x in tensors))
            return out.to(self.device), lse.float().to(self.device)

        return call

"""`REFERENCE` for a device that lacks float64, or would quietly turn it into float32."""

from collections.abc import Callable

import torch

from accel.attn.kernel import DenseCall, Launch
from accel.attn.reference import ReferenceBackend
from accel.attn.shape import Shape
from accel.attn.step import Step
from accel.attn.tensors import Result


class HostReferenceBackend(ReferenceBackend):
    """Its arithmetic is done on the host."""

    def _bind(self, shape: Shape) -> DenseCall:
        return _on_host(super()._bind(shape), self.device)

    def _prepare(self, step: Step) -> Launch:
        return _HostLaunch(super()._prepare(step))


class _HostLaunch(Launch):
    def __init__(self, inner: Launch) -> None:
        self._inner = inner
        super().__init__(inner.step)

    def update(self, step: Step) -> None:
        super().update(step)
        self._inner.update(step)

    def attend(self, *tensors: torch.Tensor | None) -> Result:  # type: ignore[override]
        return _on_host(self._inner.attend, self.step.device)(*tensors)


def _on_host(compute: Callable[..., Result], device: torch.device) -> Callable[..., Result]:
    def call(*tensors: torch.Tensor | None) -> Result:
        out, lse = compute(*(x if x is None else x.cpu() for x in tensors))
        return out.to(device), None if lse is None else lse.float().to(device)

    return call

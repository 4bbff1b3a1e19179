"""The base of backends on the vendor's operators, with the limits that `Limits` cannot state."""

import dataclasses
from functools import cache

import torch

from accel import settings
from accel.attn.limits import objections
from accel.attn.selection import BackendClass
from accel.attn.shape import Shape
from accel.attn.spec import AttentionSpec
from accel.errors import UnsupportedError
from accel.machine import Machine
from accel_npu.backends.base import AscendBackend

MAX_HEADS = 256
MAX_TOKENS = 2**20  # in one sequence, and in one call


class OperatorBackend(AscendBackend):
    def __init__(self, spec: AttentionSpec, device: torch.device, machine: Machine) -> None:
        super().__init__(spec, device, machine)
        self._refuse_if_lacking(None)

    @classmethod
    def for_call(cls, spec: AttentionSpec, shape: Shape | None) -> BackendClass:
        """The backend, with limits that name what it lacks for this call, for choice to report."""
        lacking = tuple(need for need, is_needed in cls._gaps(spec, shape).items() if is_needed)
        return _lacking(cls, lacking) if lacking else cls  # type: ignore[arg-type]

    @classmethod
    def _gaps(cls, spec: AttentionSpec, shape: Shape | None) -> dict[str, bool]:
        """What the operators cannot do, and whether this call needs it."""
        longest = 0 if shape is None else max(shape.max_query_len, shape.max_kv_len)
        return {
            f"more than {MAX_HEADS} heads": spec.num_heads > MAX_HEADS,
            f"sequences of more than {MAX_TOKENS} tokens": longest > MAX_TOKENS,
        }

    def _require(self, shape: Shape) -> None:
        self._refuse_if_lacking(shape)
        super()._require(shape)

    def _refuse_if_lacking(self, shape: Shape | None) -> None:
        narrowed = self.for_call(self.spec, shape)
        if narrowed is not type(self):
            reasons = "; ".join(objections(narrowed.limits, self._machine, self.spec, shape))
            raise UnsupportedError(
                f"{self.name} cannot serve {self.spec}: {reasons}. Leave out the name, and unset "
                f"{settings.ATTENTION_BACKEND}, to let accel choose"
            )


@cache
def _lacking(backend: BackendClass, lacking: tuple[str, ...]) -> BackendClass:
    """It requires packages that no machine has, which reads "support for sinks is absent"."""
    required = (*backend.limits.packages, *(f"support for {need}" for need in lacking))
    limits = dataclasses.replace(backend.limits, packages=required)
    return type(backend.__name__, (backend,), {"limits": limits})

"""Refusing what a CUDA graph would record wrongly."""

import torch
from accel.attn.kernel import Launch
from accel.attn.step import Step
from accel.attn.tensors import Result

from accel.attn.cache import KVCache
from accel.errors import UnsupportedError


def refuse_planning_in_capture(name: str) -> None:
    if torch.cuda.is_current_stream_capturing():
        raise UnsupportedError(
            f"{name} plans on the host, which a CUDA graph cannot capture; "
            "make the plan, or run this shape once, before the capture"
        )


class Uncapturable(Launch):
    """Takes updates, but at new addresses: a replay would keep the lengths that it recorded."""

    def __init__(self, name: str, launch: Launch) -> None:
        self._name, self._launch, self.step = name, launch, launch.step

    def update(self, step: Step) -> None:
        self._launch.update(step)
        self.step = step

    def write(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        self._refuse_capture()
        self._launch.write(k, v, cache)

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> Result:
        self._refuse_capture()
        return self._launch.attend(q, k, v, sinks, out)

    def _refuse_capture(self) -> None:
        if torch.cuda.is_current_stream_capturing():
            raise UnsupportedError(
                f"{self._name} cannot be captured in a CUDA graph and then updated; "
                "use a backend whose supports_capture is true, such as TRITON_ATTN"
            )


def guarded(name: str, launch: Launch) -> Launch:
    """Without a capacity the lengths never change, and any launch may be captured."""
    return launch if launch.step.capacity is None else Uncapturable(name, launch)

"""What is common to calling any operator: it is counted, captured, or updates a captured task."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from accel_npu.standin import device, meter


class RejectedError(RuntimeError):
    """The device would refuse these arguments, or give a result that is not defined."""


def require(condition: object, rule: str) -> None:
    if not condition:
        raise RejectedError(rule)


def require_contiguous(**tensors: torch.Tensor | None) -> None:
    for name, tensor in tensors.items():
        require(tensor is None or tensor.is_contiguous(), f"{name} must be contiguous")


def require_unused(others: dict[str, Any]) -> None:
    require(not others, f"the stand-in does not know or model {', '.join(others)}")


class Operator:
    """`kernel` checks its arguments and computes."""

    def __init__(self, name: str, kernel: Callable[..., Any]) -> None:
        self.__name__, self._kernel = name, kernel

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        machine = device.current()
        machine.is_started |= bool(args or kwargs)
        # Host lists are fixed into the task, so later edits do not reach it.
        kwargs = {name: x.copy() if isinstance(x, list) else x for name, x in kwargs.items()}
        task = partial(self._run, args, kwargs)
        if machine.updated_task is not None:
            result = machine.updated_task.replace(self.__name__, task, args, kwargs)
        elif machine.capture is not None:
            result = machine.capture.add_operator(self.__name__, task, args, kwargs)
        else:
            result = task()
        meter.record(self.__name__, args, kwargs, result)
        return result

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # What happens inside an operator is not the caller's work, to capture or to count.
        with (
            _disable_current_modes(),
            torch._C.DisableTorchFunction(),
            torch.autocast("cpu", enabled=False),
        ):
            try:
                return self._kernel(*args, **kwargs)
            except RejectedError as error:
                raise RejectedError(f"{self.__name__}: {error}") from None

"""Counts distinct shapes as compilations."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class Compiler(TorchFunctionMode):
    """FusedSDPA always reports to it. While it is entered, so does every torch operator."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: set[Hashable] = set()

    def note(self, operator: Hashable, *arguments: Any) -> None:
        self.shapes.add((operator, _form(arguments)))

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__self__", None) is torch.Tensor.is_cpu:
            return False  # so that what is counted is the card's path, not a shortcut for the host
        result = func(*args, **(kwargs or {}))
        if func is torch.tensor and "device" not in (kwargs or {}):
            return result  # made on the host; its copy to the card is counted
        if isinstance(result, torch.Tensor) or func is torch.Tensor.__setitem__:
            self.note(func.__name__, args, kwargs)
        return result


def _form(value: Any) -> Hashable:
    """A graph is keyed by the shapes of its tensors and the values of everything else."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype
    if isinstance(value, tuple | list):
        return tuple(map(_form, value))
    if isinstance(value, dict):
        return _form(list(value.items()))
    return repr(value)

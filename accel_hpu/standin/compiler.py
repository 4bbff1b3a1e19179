"""Counts distinct shapes as compilations."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

STABLE_SORT_LIMIT = 37  # elements; the bridge moves a longer stable sort to the host


class Compiler(TorchFunctionMode):
    """Kernels and graphs always report to it. While it is entered, so does every torch operator.

    Attributes:
        graphs: those that `torch.compile` has handed to `hpu_backend`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.shapes: set[Hashable] = set()
        self.graphs: list[torch.fx.GraphModule] = []

    def note(self, operator: Hashable, *arguments: Any) -> None:
        self.shapes.add((operator, _form(arguments)))

    def hpu_backend(self, graph: torch.fx.GraphModule, inputs: Any) -> Callable[..., Any]:
        """Each call is a compilation, so a guard that fails after the warm-up is counted."""
        self.graphs.append(graph)
        self.note("graph", len(self.graphs))
        return partial(launch_graph, graph)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        if getattr(func, "__self__", None) is torch.Tensor.is_cpu:
            return False  # so that what is counted is the card's path, not a shortcut for the host
        if kwargs.get("stable") and args[0].shape[kwargs.get("dim", -1)] > STABLE_SORT_LIMIT:
            raise RuntimeError(f"a stable sort of over {STABLE_SORT_LIMIT} would run on the host")
        result = func(*args, **kwargs)
        if func is torch.tensor and "device" not in kwargs:
            return result  # made on the host; its copy to the card is counted
        if isinstance(result, torch.Tensor) or func is torch.Tensor.__setitem__:
            self.note(func.__name__, args, kwargs)
        return result


def launch_graph(graph: torch.fx.GraphModule, *tensors: torch.Tensor) -> Any:
    with torch._C.DisableTorchFunction():  # one launch, whatever it does inside
        return graph(*tensors)


def _form(value: Any) -> Hashable:
    """A graph is keyed by the shapes of its tensors and the values of everything else."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype
    if isinstance(value, tuple | list):
        return tuple(map(_form, value))
    if isinstance(value, dict):
        return _form(list(value.items()))
    return repr(value)

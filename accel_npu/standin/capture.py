"""Recording work for a graph: torch's operators and the vendor's, on the same tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from accel_npu.standin.meter import HOST_READS
from accel_npu.standin.operator import require
from accel_npu.standin.runtime import Stream


class Task:
    """One vendor call, whose host arguments change only through `replace`."""

    def __init__(self, name: str, run: Callable[[], Any], arguments: Any, stream: Stream) -> None:
        self.stream, self._form, self._run = stream, _form(name, arguments), run

    def __call__(self) -> Any:
        return self._run()

    def replace(
        self, name: str, run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        require(
            _form(name, (args, kwargs)) == self._form,
            "an update must repeat the captured call, on the same tensors and as many sequences",
        )
        self._run = run
        return tuple(kwargs["out"])


class Capture(TorchDispatchMode):
    """Work runs once, to give its results their shapes, and what it overwrites is put back."""

    def __init__(self, stream: Stream) -> None:
        super().__init__()
        self.stream = stream
        self.steps: list[Callable[[], object]] = []
        self.group: list[Task] | None = None
        self._overwritten: list[tuple[torch.Tensor, torch.Tensor]] = []

    def __torch_dispatch__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        require(func.overloadpacket not in HOST_READS, f"a capture cannot wait for {func}")
        if torch.Tag.inplace_view in func.tags:  # changes a shape, and no value
            return func(*args, **kwargs)
        parameters = func._schema.arguments
        given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
        for parameter in parameters:
            if parameter.alias_info is not None and parameter.alias_info.is_write:
                self._overwritten += [(x, x.clone()) for x in _tensors(given.get(parameter.name))]
        return self._add(partial(func, *args, **kwargs))

    def add_operator(
        self, name: str, run: Callable[[], Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if name.endswith("_get_max_workspace"):  # host work only
            return run()
        task = Task(name, run, (args, kwargs), self.stream)
        if self.group is not None:
            require(kwargs.get("workspace") is not None, "a task needs `.out` and a workspace")
            self.group.append(task)
        return self._add(task)

    def undo(self) -> None:
        with torch.inference_mode():
            for tensor, before in reversed(self._overwritten):
                tensor.copy_(before)

    def _add(self, run: Callable[[], Any]) -> Any:
        result = run()
        self.steps.append(partial(_repeat, run, _tensors(result)))
        return result


def _repeat(run: Callable[[], Any], targets: list[torch.Tensor]) -> None:
    for target, result in zip(targets, _tensors(run()), strict=True):
        if target.data_ptr() != result.data_ptr():  # neither a view nor written in place
            target.copy_(result)


def _tensors(values: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, torch.Tensor)]


def _form(name: str, arguments: Any) -> tuple[object, ...]:
    """All that an update must keep."""
    leaves = tree_leaves(arguments)
    return name, len(leaves), [(x.data_ptr(), x.shape) for x in _tensors(leaves)]

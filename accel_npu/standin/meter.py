"""Counting what code asks of the device: vendor calls, reads by the host, copies of a cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import wraps
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

aten = torch.ops.aten
# On a device, each of these copies a value to the host, or a count that depends on values.
HOST_READS = {
    aten._local_scalar_dense,
    aten.item,
    aten.is_nonzero,
    aten.equal,
    aten.nonzero,
    aten.masked_select,
}
HOST_METHODS = {"cpu", "numpy", "tolist", "__array__"}


class Call(NamedTuple):
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


@dataclass
class Usage:
    calls: list[Call] = field(default_factory=list)
    host_reads: int = 0
    cache_copies: int = 0

    @property
    def operators(self) -> list[Call]:
        """The calls that compute, without those of the runtime."""
        return [call for call in self.calls if call.name.startswith(("npu_", "_npu_"))]

    @property
    def host_waits(self) -> int:
        """Reads by the host, and waits for a stream or the device, but not for one event."""
        waits = "synchronize", "Stream.synchronize"
        return self.host_reads + sum(call.name in waits for call in self.calls)


_watching: list[Usage] = []


@contextmanager
def watch(*cache: torch.Tensor) -> Iterator[Usage]:
    """Counts inside the block. Any torch operator that reads `cache` into new memory copies it."""
    usage = Usage()
    _watching.append(usage)
    try:
        with _Methods(usage), _Operators(usage, _storages(cache)):
            yield usage
    finally:
        _watching.pop()


def record(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
    for usage in _watching:
        usage.calls.append(Call(name, args, kwargs, result))


def logged(function: Any) -> Any:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        record(function.__qualname__, args, kwargs, result)
        return result

    return call


class _Methods(TorchFunctionMode):
    def __init__(self, usage: Usage) -> None:
        super().__init__()
        self._usage = usage

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._usage.host_reads += getattr(func, "__name__", "") in HOST_METHODS
        return func(*args, **kwargs or {})


class _Operators(TorchDispatchMode):
    def __init__(self, usage: Usage, cache: set[int]) -> None:
        super().__init__()
        self._usage, self._cache = usage, cache

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self._usage.host_reads += func.overloadpacket in HOST_READS
        if self._cache & _storages((args, kwargs)) and _storages(result) - self._cache:
            self._usage.cache_copies += 1
        return result


def _storages(values: Any) -> set[int]:
    tensors = (x for x in tree_leaves(values) if isinstance(x, torch.Tensor))
    return {tensor.untyped_storage().data_ptr() for tensor in tensors}

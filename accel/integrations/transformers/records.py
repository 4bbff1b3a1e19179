"""Counting which backend served each layer."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch.compiler import is_dynamo_compiling

from accel import functional
from accel.attn.descriptor import BatchDescriptor, mask_kind

Calls = Counter[tuple[torch.nn.Module, str]]
_records: list[Calls] = []
_compiled_layers: WeakValueDictionary[int, torch.nn.Module] = WeakValueDictionary()
_anchor = torch.zeros((), device="cpu")  # the compiler drops an operator that changes nothing


@contextmanager
def record() -> Iterator[Calls]:
    """Counts the calls made meanwhile, in any thread, by `(layer, backend name)`."""
    calls: Calls = Counter()
    _records.append(calls)
    try:
        yield calls
    finally:
        _records[:] = [each for each in _records if each is not calls]


def count(layer: torch.nn.Module, backend: str) -> None:
    for calls in list(_records):
        calls[layer, backend] += 1


def count_dense(layer: torch.nn.Module, *call: Any) -> None:
    """`call` is q, k, v, mask, key indices, sinks, causal, scale, window and softcap."""
    if not _records:
        return
    if is_dynamo_compiling():
        _remember(layer)
        detached = (x.detach() if isinstance(x, torch.Tensor) else x for x in call)
        _count_when_run(_anchor, id(layer), *detached)
    elif backend := _backend_name(*call):
        count(layer, backend)


def _backend_name(q: Any, k: Any, v: Any, mask: Any, indices: Any, *options: Any) -> str | None:
    if not (q.numel() and k.numel()):
        return None
    arguments: Any = (*options, False, None)
    backend = functional.backend_for(q, k, v, mask, *arguments, key_indices=indices)
    kind = mask_kind(None if mask is None else mask[(None,) * (4 - mask.ndim)])
    return backend._dense_kernel_for(BatchDescriptor(len(q), q.shape[1], k.shape[1], kind))[0].name


@torch.compiler.assume_constant_result
def _remember(layer: torch.nn.Module) -> None:
    _compiled_layers[id(layer)] = layer


@torch.library.custom_op(
    "accel::count_call",
    mutates_args=("anchor",),
    schema="(Tensor(a!) anchor, int layer, Tensor q, Tensor k, Tensor v, Tensor? mask, "
    "Tensor? indices, Tensor? sinks, bool causal, float? scale, SymInt? window, float? softcap) "
    "-> ()",
)
def _count_when_run(anchor: torch.Tensor, layer: int, *call: Any) -> None:
    count_dense(_compiled_layers[layer], *call)

"""Small tensor helpers that the core and the backends share."""

from collections.abc import Callable
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import torch

from accel.utils.index import Ints, ragged_arange

Result = tuple[torch.Tensor, torch.Tensor | None]  # the output, and its log-sum-exp if computed
Rows = slice | torch.Tensor
Returned = TypeVar("Returned")
ALIGNMENT = 16  # bytes: the widest load of today's accelerators
_unpinned_types: dict[str, bool] = {}  # by type of device, whether its copies may be asynchronous


def to_device(values: npt.NDArray[Any], device: torch.device) -> torch.Tensor:
    """Host values on the device, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(values)
    if device.type == "cpu":
        return tensor
    if device.type in _unpinned_types:
        return tensor.to(device, non_blocking=_unpinned_types[device.type])
    return tensor.pin_memory().to(device, non_blocking=True)


def disable_pinning(device_type: str, *, non_blocking: bool = True) -> None:
    """For a device that has no pinned memory, or copies ordinary host memory sooner."""
    _unpinned_types[device_type] = non_blocking


def row_index(firsts: Ints, counts: Ints, device: torch.device) -> Rows:
    """These runs of rows: a slice if each follows the one before, which spares a gather."""
    firsts, counts = firsts[counts > 0], counts[counts > 0]
    if (firsts[1:] == (firsts + counts)[:-1]).all():
        first = int(firsts[:1].sum())
        return slice(first, first + int(counts.sum()))
    return to_device(ragged_arange(firsts, counts), device)


def is_aligned(tensor: torch.Tensor) -> bool:
    """Whether each row of the last axis is unbroken and starts on a 16-byte boundary."""
    if tensor.data_ptr() % ALIGNMENT:
        return False
    unit = ALIGNMENT // tensor.element_size()
    *outer, last = tensor.stride()
    for stride in outer:
        if stride % unit or not stride:
            return False
    return last == 1


def aligned(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor itself if vector loads can read it, else a fresh contiguous copy."""
    if is_aligned(tensor):
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def shares_memory(tensor: torch.Tensor, *others: torch.Tensor | None) -> bool:
    memory = tensor.untyped_storage().data_ptr()
    for other in others:
        if other is not None and other.untyped_storage().data_ptr() == memory:
            return True
    return False


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors of one dtype have an element in common. Interleaved ones have none."""
    if not (a.numel() and b.numel() and a.data_ptr()):  # a meta tensor has no address
        return False
    distance = b.data_ptr() - a.data_ptr()
    return _overlap(a.shape, a.stride(), b.shape, b.stride(), a.element_size(), distance)


def overlaps_itself(tensor: torch.Tensor) -> bool:
    if not tensor.numel() or tensor.is_contiguous():
        return False
    shape, strides = tensor.shape, tensor.stride()
    # Two elements that coincide first differ on some axis, where one index may be taken as 0.
    return any(
        _overlap(
            (1, *shape[i + 1 :]), strides[i:], (size - 1, *shape[i + 1 :]), strides[i:], 1, step
        )
        for i, (size, step) in enumerate(zip(shape, strides, strict=True))
        if size > 1
    )


@lru_cache(1024)
def _overlap(
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    other_shape: tuple[int, ...],
    other_strides: tuple[int, ...],
    itemsize: int,
    distance: int,
) -> bool:
    def array(at: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        steps = tuple(
            itemsize * step * (size > 1) for size, step in zip(shape, strides, strict=True)
        )
        layout = {"shape": tuple(shape), "strides": steps, "typestr": f"|V{itemsize}", "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__={**layout, "data": (at, True)}))

    first = 1 + max(-distance, 0)  # made-up addresses, as numpy compares and never reads them
    return np.shares_memory(
        array(first, shape, strides), array(first + distance, other_shape, other_strides)
    )


def without_autocast(device_type: str, call: Callable[[Any], Returned], argument: Any) -> Returned:
    """For use where autocast is on. It would be a hidden downcast, and fails on mixed halves."""
    torch.set_autocast_enabled(device_type, False)
    try:
        return call(argument)
    finally:
        torch.set_autocast_enabled(device_type, True)


def pad_rows(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    present, *rest = tensor.shape
    if present == rows:
        return tensor
    return torch.cat([tensor, tensor.new_zeros(rows - present, *rest)])


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def wants_grad(*tensors: torch.Tensor | None) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return False

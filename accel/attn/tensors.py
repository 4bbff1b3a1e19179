"""Small tensor helpers that the core and the backends share."""

from typing import Any

import numpy.typing as npt
import torch

Result = tuple[torch.Tensor, torch.Tensor | None]  # the output, and its log-sum-exp if computed
ALIGNMENT = 16  # bytes: the widest load of today's accelerators


def upload(values: npt.NDArray[Any], device: torch.device) -> torch.Tensor:
    """Host values on the device, without waiting for the work that is queued there."""
    tensor = torch.from_numpy(values)
    if device.type == "cpu":
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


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

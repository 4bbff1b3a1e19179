"""Checks of single tensors, with messages that name the argument."""

import sys

import torch
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from accel.errors import InvalidInputError
from accel.utils.tensors import overlaps_itself


def check_is_tensor(name: str, value: object, device: torch.device | None = None) -> None:
    if not isinstance(value, torch.Tensor):
        raise InvalidInputError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        raise InvalidInputError(f"{name} must be an ordinary tensor, not a sparse or nested one")
    if type(value) is not torch.Tensor and not _is_its_memory(value):
        raise InvalidInputError(
            f"{name} is a {type(value).__name__}, whose values are not in its memory; "
            "give an ordinary tensor"
        )
    if device is not None and value.device != device:
        raise InvalidInputError(f"{name} is on {value.device}; move it to {device}")


def check_tensor(
    name: str,
    value: torch.Tensor,
    shape: tuple[int, ...],
    axes: str,
    dtype: torch.dtype,
    device: torch.device,
) -> None:
    check_is_tensor(name, value, device)
    if value.shape != shape:
        raise InvalidInputError(
            f"{name} is shaped {list(value.shape)}; expected [{axes}] = {list(shape)}"
        )
    if value.dtype is not dtype:
        raise InvalidInputError(f"{name} is {value.dtype}; expected {dtype}")


def check_axes(name: str, value: torch.Tensor, count: int, axes: str) -> None:
    check_is_tensor(name, value)
    if value.ndim != count:
        raise InvalidInputError(f"{name} is shaped {list(value.shape)}; expected [{axes}]")


def check_writable(name: str, tensor: torch.Tensor) -> None:
    if overlaps_itself(tensor):
        raise InvalidInputError(
            f"{name} is an expanded view, or overlaps itself; give it memory of its own"
        )


def _is_its_memory(tensor: torch.Tensor) -> bool:
    """Kernels read memory, so they would miss what a subclass does to torch's operators."""
    biases = sys.modules.get("torch.nn.attention.bias")  # slow to import, and rarely used
    if biases and isinstance(tensor, biases.CausalBias):
        return False
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return is_plain or isinstance(tensor, FakeTensor | FunctionalTensor)

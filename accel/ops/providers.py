"""Finding who serves an operator.

A provider is a module with a function per operator that it has. It gets checked inputs with no
gradients and at least one element, rows flattened to two axes, and gives `None` to pass.
"""

import importlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch

from accel.errors import InvalidInputError, UnsupportedError
from accel.platform.base import OmniPlatform
from accel.platform.detection import platform_of
from accel.utils.tensors import wants_grad


def serve(operator: str, order: Sequence[str] | None, *arguments: Any) -> Any:
    first: torch.Tensor = arguments[0]
    platform = platform_of(first.device)
    tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    is_plain = not wants_grad(*tensors) and all(tensor.numel() for tensor in tensors)
    if order is not None:
        order = checked_order(platform, operator, order)
    functions = _functions(platform, operator, order)
    for name, function in functions.items():
        if (is_plain or name == "native") and (result := function(*arguments)) is not None:
            return result
    raise UnsupportedError(
        f"{' and '.join(functions)} cannot serve this call of {operator} on {first.dtype}; "
        "'native' can, so put it last among the providers"
    )


def checked_order(platform: OmniPlatform, operator: str, order: object) -> tuple[str, ...]:
    defaults = platform.get_default_ir_op_priority()
    if operator not in defaults:
        raise InvalidInputError(f"unknown operator {operator!r}; there are {', '.join(defaults)}")
    if not isinstance(order, list | tuple) or not order:
        raise InvalidInputError(f"the providers of {operator} must be a list, got {order!r}")
    names = tuple(str(name).strip().lower() for name in order)
    if unknown := [name for name in names if name not in defaults[operator]]:
        raise InvalidInputError(
            f"{operator} has no provider {unknown[0]!r} on the {platform.name} platform; "
            f"there are {', '.join(defaults[operator])}"
        )
    return names


@cache
def _functions(
    platform: OmniPlatform, operator: str, order: tuple[str, ...] | None
) -> dict[str, Callable[..., Any]]:
    modules = {**platform.op_providers, "native": "accel.ops.native"}
    names = order or platform.get_default_ir_op_priority()[operator]
    return {name: getattr(importlib.import_module(modules[name]), operator) for name in names}

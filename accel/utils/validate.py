"""Checks of single values and of lists of integers, with messages that name the argument."""

import enum
import math
import numbers
from contextlib import suppress
from operator import countOf
from typing import Any, TypeVar

import numpy as np
import torch

from accel.errors import InvalidInputError, did_you_mean

Choice = TypeVar("Choice", bound=enum.StrEnum)
MAX_ENTRIES = 2**28  # in a list, or in all the block tables of a batch, padding included


def integer(name: str, value: object, least: int = 1, most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InvalidInputError(f"{name} must be an integer of at least {least}, got {value!r}")
    if most is not None and int(value) > most:
        raise InvalidInputError(f"{name} is {value}, past the limit of {most}")
    return int(value)


def real(name: str, value: object, *, positive: bool = False) -> float:
    number = math.nan
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        with suppress(OverflowError):
            number = float(value)
    if not math.isfinite(number):
        raise InvalidInputError(f"{name} must be a finite number, got {value!r}")
    if positive and number <= 0:
        raise InvalidInputError(f"{name} must be above 0, or None for none, got {value!r}")
    return number


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise InvalidInputError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def member(name: str, value: object, choices: type[Choice]) -> Choice:
    if isinstance(value, str):
        for choice in choices:
            if choice == value.strip().lower().replace("-", "_"):
                return choice
    hint = did_you_mean(str(value).lower(), choices)
    raise InvalidInputError(f"{name} must be one of {', '.join(choices)}, got {value!r}{hint}")


def check_count(name: str, count: int, most: int) -> None:
    if count > most:
        raise InvalidInputError(f"{name} has {count} entries, past the limit of {most}")


def count_of(values: Any) -> int:
    """The length of a list or the size of an array, found without reading it; else 0."""
    if isinstance(values, (list, tuple)):
        return len(values)
    if isinstance(values, range):  # whose `len` may overflow
        return max(-((values.start - values.stop) // values.step), 0)
    return math.prod(values.shape) if isinstance(values, np.ndarray | torch.Tensor) else 0


def host_integers(name: str, values: Any, most: int = MAX_ENTRIES) -> list[int]:
    """A list, 1-D array or 1-D CPU tensor of `most` integers or fewer, as a new list."""
    items: Any = values
    check_count(name, count_of(values), most)
    if not isinstance(values, (list, tuple, range)):
        if isinstance(values, torch.Tensor) and not values.is_cpu:
            raise InvalidInputError(
                f"{name} is on {values.device}; give host values (a list, an array or a CPU tensor)"
            )
        items = values.tolist() if hasattr(values, "tolist") else None
        if not isinstance(items, list):
            raise InvalidInputError(f"{name} must be a list of integers, got {values!r}")
    if countOf(map(type, items), int) == len(items):
        return list(items)
    plain: list[Any] = [
        x.tolist() if isinstance(x, np.generic | torch.Tensor) else x for x in items
    ]
    for item in plain:
        if isinstance(item, bool) or not isinstance(item, int):
            raise InvalidInputError(f"{name} must hold integers, got {item!r}")
    return plain

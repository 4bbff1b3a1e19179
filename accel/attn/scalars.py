"""Checks of single values, with messages that name the argument."""

import enum
import math
import numbers
from contextlib import suppress
from typing import TypeVar

import numpy as np

from accel.errors import InvalidInputError, did_you_mean

Choice = TypeVar("Choice", bound=enum.StrEnum)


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

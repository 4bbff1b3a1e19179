"""Index arithmetic on the host."""

from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

Ints = npt.NDArray[Any]
Count = TypeVar("Count", int, Ints)


def cdiv(count: Count, size: int) -> Count:
    return (count + (size - 1)) // size


def indptr(counts: Ints) -> Ints:
    """0, then the running totals."""
    totals = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, out=totals[1:])
    return totals


def ragged_arange(firsts: Ints | int, counts: Ints) -> Ints:
    """`first, first + 1, ...` for `count` values, for each pair, end to end."""
    starts = indptr(counts)
    return (firsts - starts[:-1]).repeat(counts) + np.arange(starts[-1])


def largest(values: Ints) -> int:
    """The largest of one or more values. `max()` takes several times as long to start."""
    return int(values[values.argmax()])

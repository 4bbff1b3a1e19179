"""The sequences of one step, as the runtime describes them."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import lru_cache
from itertools import pairwise
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch

from accel.attn.tables import INDEX_DTYPES, MAX_SEQUENCES, BlockTables
from accel.errors import InvalidInputError
from accel.utils import validate
from accel.utils.index import Ints, indptr, largest
from accel.utils.validate import host_integers

MAX_TOKENS = 2**27  # in one sequence, and in the tensors of one step
MAX_SPANS = 2**20  # in one batch
MAX_REMEMBERED = 1024  # sequences of a batch of which anything is kept for later ones
Lengths = Sequence[int] | Ints | torch.Tensor
Span = tuple[int, int]


class Counts:
    """One checked length per sequence, in each form that planning needs."""

    __slots__ = ("_starts", "array", "most", "total", "values")

    @staticmethod
    def of(name: str, given: Lengths) -> "Counts":
        values = host_integers(name, given, MAX_SEQUENCES)
        count = len(values)
        if 0 < count <= MAX_REMEMBERED and values[0] == values[-1] and values == values[:1] * count:
            return _all_equal(name, values[0], count)
        return Counts(name, tuple(values))

    def __init__(self, name: str, values: tuple[int, ...]) -> None:
        self.values = values
        try:  # packed as unsigned, which refuses negative values on the way
            packed = struct.pack(f"{len(values)}I", *values)
            self.array: Ints = np.frombuffer(packed, np.uint32).astype(np.int64)
            self.most = largest(self.array) if values else 0
        except struct.error:
            self.most = MAX_TOKENS + 1
        if self.most > MAX_TOKENS:
            index = next(i for i, length in enumerate(values) if not 0 <= length <= MAX_TOKENS)
            raise InvalidInputError(
                f"{name}[{index}] is {values[index]}; lengths run from 0 to {MAX_TOKENS}"
            )
        self.total = sum(values)
        self._starts: Ints | None = None

    @property
    def starts(self) -> Ints:
        """0, then the running totals."""
        if self._starts is None:
            self._starts = indptr(self.array)
        return self._starts


@lru_cache(256)
def _all_equal(name: str, length: int, count: int) -> Counts:
    """A decode step has the query lengths of the one before."""
    return Counts(name, (length,) * count)


@dataclass(frozen=True, init=False, eq=False)
class Batch:
    """Host values are copied, so the caller may reuse its lists at once.

    Args:
        query_lens: queries per sequence.
        kv_lens: all keys per sequence, cached and new. Packed self-attention may leave it out.
        block_tables: each sequence's cache blocks, ragged or padded. Paged only.
        new_kv_lens: how many of each sequence's last keys `run` receives.
        device_kv_lens: the exact `kv_lens` on the device; `kv_lens` are then upper bounds.
        spans: each sequence's `(start, end)` ranges of positions whose tokens see each other.
    """

    query_lens: tuple[int, ...]
    kv_lens: tuple[int, ...] | None
    block_tables: BlockTables | None
    new_kv_lens: tuple[int, ...] | None
    device_kv_lens: torch.Tensor | None
    spans: tuple[tuple[Span, ...], ...] | None = None
    if TYPE_CHECKING:  # not a field
        _counts: ClassVar[tuple[Counts, Counts | None, Counts | None]]

    def __init__(
        self,
        *,
        query_lens: Lengths,
        kv_lens: Lengths | None = None,
        block_tables: Sequence[Lengths] | Ints | torch.Tensor | BlockTables | None = None,
        new_kv_lens: Lengths | None = None,
        device_kv_lens: torch.Tensor | None = None,
        spans: Sequence[Sequence[Lengths]] | Ints | torch.Tensor | None = None,
    ) -> None:
        if device_kv_lens is not None and not _is_index_vector(device_kv_lens):
            raise InvalidInputError(
                "device_kv_lens must be a 1-D int32 or int64 tensor; give host values as kv_lens"
            )
        queries = Counts.of("query_lens", query_lens)
        keys = None if kv_lens is None else Counts.of("kv_lens", kv_lens)
        new_keys = None if new_kv_lens is None else Counts.of("new_kv_lens", new_kv_lens)
        values: dict[str, Any] = {
            "query_lens": queries.values,
            "kv_lens": keys and keys.values,
            "block_tables": None if block_tables is None else BlockTables.of(block_tables),
            "new_kv_lens": new_keys and new_keys.values,
            "device_kv_lens": device_kv_lens,
            "spans": None if spans is None else _checked_spans(spans),
        }
        count = len(values["query_lens"])
        for name, value in values.items():
            if value is not None and len(value) != count:
                raise InvalidInputError(
                    f"{name} has {len(value)} entries but query_lens has {count}; "
                    "give one per sequence"
                )
        vars(self).update(values, _counts=(queries, keys, new_keys))


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """The largest batch that a plan will be updated to."""

    sequences: int
    tokens: int
    max_query_len: int
    max_kv_len: int

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            most = MAX_SEQUENCES if name == "sequences" else MAX_TOKENS
            vars(self)[name] = validate.integer(name, getattr(self, name), most=most)


def _checked_spans(spans: Any) -> tuple[tuple[Span, ...], ...]:
    rows = _listed("spans", spans, MAX_SEQUENCES)
    validate.check_count("spans", sum(map(validate.count_of, rows)), MAX_SPANS)
    return tuple(_spans_of_one(f"spans[{i}]", row) for i, row in enumerate(rows))


def _spans_of_one(name: str, given: Any) -> tuple[Span, ...]:
    """In order, and without the empty ones, which pad an array."""
    spans = []
    for i, pair in enumerate(_listed(name, given, MAX_SPANS)):
        ends = host_integers(f"{name}[{i}]", pair, 2)
        if len(ends) != 2 or not 0 <= ends[0] <= ends[1] <= MAX_TOKENS:
            raise InvalidInputError(
                f"{name}[{i}] is {tuple(ends)}; a span is (start, end), "
                f"with 0 <= start <= end <= {MAX_TOKENS}"
            )
        if ends[0] < ends[1]:
            spans.append((ends[0], ends[1]))
    spans.sort()
    for earlier, later in pairwise(spans):
        if later[0] < earlier[1]:
            raise InvalidInputError(f"{name} holds {earlier} and {later}, which overlap")
    return tuple(spans)


def _listed(name: str, values: Any, most: int) -> Sequence[Any]:
    if isinstance(values, torch.Tensor) and not values.is_cpu:
        raise InvalidInputError(f"{name} is on {values.device}; give host values")
    if isinstance(values, np.ndarray | torch.Tensor):
        validate.check_count(name, validate.count_of(values) // 2, most)
        values = values.tolist()
    if not isinstance(values, list | tuple):
        raise InvalidInputError(
            f"{name} must be a list, got {values!r}; give each sequence a list of (start, end)"
        )
    validate.check_count(name, len(values), most)
    return values


def _is_index_vector(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 1 and value.dtype in INDEX_DTYPES

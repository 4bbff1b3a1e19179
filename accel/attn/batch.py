"""The sequences of one step, as the runtime describes them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch

from accel.attn import scalars
from accel.attn.tables import INDEX_DTYPES, BlockTables, Ints, host_integers
from accel.errors import InvalidInputError

MAX_TOKENS = 2**27  # in one sequence, and in the tensors of one step
Lengths = Sequence[int] | Ints | torch.Tensor


@dataclass(frozen=True, init=False, eq=False)
class Batch:
    """Host values are copied, so the caller may reuse its lists at once.

    Args:
        query_lens: queries per sequence.
        kv_lens: all keys per sequence, cached and new. Packed self-attention may leave it out.
        block_tables: each sequence's cache blocks, ragged or padded. Paged only.
        new_kv_lens: how many of each sequence's last keys `run` receives.
        device_kv_lens: the exact `kv_lens` on the device; `kv_lens` are then upper bounds.
    """

    query_lens: tuple[int, ...]
    kv_lens: tuple[int, ...] | None
    block_tables: BlockTables | None
    new_kv_lens: tuple[int, ...] | None
    device_kv_lens: torch.Tensor | None

    def __init__(
        self,
        *,
        query_lens: Lengths,
        kv_lens: Lengths | None = None,
        block_tables: Sequence[Lengths] | Ints | torch.Tensor | BlockTables | None = None,
        new_kv_lens: Lengths | None = None,
        device_kv_lens: torch.Tensor | None = None,
    ) -> None:
        if device_kv_lens is not None and not _is_index_vector(device_kv_lens):
            raise InvalidInputError(
                "device_kv_lens must be a 1-D int32 or int64 tensor; give host values as kv_lens"
            )
        values: dict[str, Any] = {
            "query_lens": _lengths("query_lens", query_lens),
            "kv_lens": None if kv_lens is None else _lengths("kv_lens", kv_lens),
            "block_tables": None if block_tables is None else BlockTables.of(block_tables),
            "new_kv_lens": None if new_kv_lens is None else _lengths("new_kv_lens", new_kv_lens),
            "device_kv_lens": device_kv_lens,
        }
        count = len(values["query_lens"])
        for name, value in values.items():
            if value is not None and len(value) != count:
                raise InvalidInputError(
                    f"{name} has {len(value)} entries but query_lens has {count}; "
                    "give one per sequence"
                )
        vars(self).update(values)


@dataclass(frozen=True, kw_only=True)
class Capacity:
    """The largest batch that a plan will be updated to."""

    sequences: int
    tokens: int
    max_query_len: int
    max_kv_len: int

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            vars(self)[name] = scalars.integer(name, getattr(self, name), most=MAX_TOKENS)


def _is_index_vector(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 1 and value.dtype in INDEX_DTYPES


def _lengths(name: str, values: Lengths) -> tuple[int, ...]:
    lengths = host_integers(name, values)
    if lengths and not 0 <= min(lengths) <= max(lengths) <= MAX_TOKENS:
        index = next(i for i, length in enumerate(lengths) if not 0 <= length <= MAX_TOKENS)
        raise InvalidInputError(
            f"{name}[{index}] is {lengths[index]}; lengths run from 0 to {MAX_TOKENS}"
        )
    return tuple(lengths)

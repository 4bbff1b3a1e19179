"""Block tables in one form, whether they came ragged, padded or on the device."""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch

from accel.errors import InvalidInputError
from accel.utils.index import Ints, indptr
from accel.utils.validate import MAX_ENTRIES, check_count, count_of, host_integers

MAX_SLOTS = 2**31 - 1  # kernels count cache slots in 32 bits
MAX_SEQUENCES = 2**20
INT32 = np.dtype(np.int32)
INDEX_DTYPES = (torch.int32, torch.int64)


@dataclass(frozen=True, eq=False)
class BlockTables:
    """Sequence `i` lists its blocks in `ids[starts[i] : starts[i] + widths[i]]`."""

    ids: Ints | torch.Tensor
    starts: Ints
    widths: Ints
    least_width: int = 0  # no table is narrower

    @classmethod
    def of(cls, tables: Any) -> "BlockTables":
        """Copies host tables. A device tensor is kept as it is."""
        if isinstance(tables, BlockTables):
            return tables
        if isinstance(tables, torch.Tensor):
            if not tables.is_cpu:
                return cls.on_device(tables)
            if tables.is_floating_point() and tables.numel():
                raise InvalidInputError(f"block_tables must hold integers, got {tables.dtype}")
            tables = tables.numpy()
        if isinstance(tables, np.ndarray) and tables.dtype != object:
            return cls._padded(tables, tables.dtype.kind in "iu" or not tables.size)
        if not isinstance(tables, Sequence | np.ndarray) or isinstance(tables, str | range):
            raise InvalidInputError(
                f"block_tables must be a list of lists or a 2-D array, got {tables!r}"
            )
        check_count("block_tables", len(tables), MAX_SEQUENCES)
        check_count("block_tables", sum(map(count_of, tables)), MAX_ENTRIES)
        rows = [_packed_row(i, row) for i, row in enumerate(tables)]
        widths = np.fromiter(map(len, rows), np.int64, len(rows)) // 4
        return cls(np.frombuffer(bytearray().join(rows), np.int32), indptr(widths)[:-1], widths)

    @classmethod
    def on_device(cls, table: torch.Tensor) -> "BlockTables":
        """Never read by the host."""
        return cls._padded(table, table.dtype in INDEX_DTYPES)

    @classmethod
    def _padded(cls, table: Ints | torch.Tensor, holds_integers: bool) -> "BlockTables":
        if tuple(table.shape) == (0,):
            table = table.reshape(0, 0)
        if table.ndim != 2 or not holds_integers:
            raise InvalidInputError(
                "block_tables must be integers shaped [sequences, blocks], "
                f"got {table.dtype} shaped {list(table.shape)}"
            )
        rows, width = table.shape
        check_count("block_tables", rows, MAX_SEQUENCES)
        check_count("block_tables", rows * width, MAX_ENTRIES)
        ids = _narrow(table).ravel() if isinstance(table, np.ndarray) else table
        return cls(ids, *_even_rows(rows, width), width)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, sequence: int) -> list[int]:
        start = self.starts[sequence]
        return list(self.ids.reshape(-1)[start : start + self.widths[sequence]].tolist())

    def __iter__(self) -> Iterator[list[int]]:
        return (self[sequence] for sequence in range(len(self)))


@lru_cache(16)
def _even_rows(rows: int, width: int) -> tuple[Ints, Ints]:
    return np.arange(rows) * width, np.array([width]).repeat(rows)


def _packed_row(index: int, row: Any) -> bytes:
    """One table as 32-bit integers. `struct` checks and converts a list in one quick pass."""
    if type(row) is list and row and type(row[0]) is int:
        try:
            return struct.pack(f"{len(row)}i", *row)
        except (struct.error, TypeError):
            pass
    ids = host_integers(f"block_tables[{index}]", row)
    if ids and not -MAX_SLOTS <= min(ids) <= max(ids) <= MAX_SLOTS:
        ids = [max(-MAX_SLOTS, min(block, MAX_SLOTS)) for block in ids]
    return struct.pack(f"{len(ids)}i", *ids)


def _narrow(ids: Ints) -> Ints:
    """An int32 copy in which an id that does not fit stays invalid, rather than wrap around."""
    if ids.dtype is INT32:
        return ids.copy()
    may_not_fit = ids.size and ids.itemsize >= 4
    if may_not_fit and not -MAX_SLOTS <= int(ids.min()) <= int(ids.max()) <= MAX_SLOTS:
        ids = np.clip(ids.astype(np.int64, copy=False), -MAX_SLOTS, MAX_SLOTS)
    return ids.astype(np.int32, order="C")

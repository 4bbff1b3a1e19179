"""Lengths and page tables for a vendor's kernel, worked out on the device at fixed addresses."""

from typing import NamedTuple

import torch

from accel.attn.batch import Capacity
from accel.attn.mask import Visibility
from accel.attn.spec import AttentionSpec
from accel.utils.index import cdiv


class VarlenTables(NamedTuple):
    """Contiguous int32 tensors on the device, and two bounds that the host knows.

    Attributes:
        page_table: `[sequences, width]`, if paged. Every id lies within the cache.
        max_query_len: 1 only if `q` has exactly one row for each sequence.
    """

    cu_seqlens_q: torch.Tensor
    cu_seqlens_k: torch.Tensor
    kv_lens: torch.Tensor
    page_table: torch.Tensor | None
    max_query_len: int
    max_kv_len: int


class TableBuilder:
    """`fill` only launches. It takes any values, and no table then leads outside a tensor.

    A kernel is shown the step in one of three ways:

    - In a decode, each row is a sequence, and padding sees one key.
    - As it is, if the kernel takes empty sequences and fully masked rows.
    - Compacted: just the rows that see a key are gathered, and an empty sequence gets one row.

    Attributes:
        is_masked: `[tokens]`: the rows whose results are to be replaced by that of seeing no key.
        query_index, key_index: if compacted, the row of `q`, or of a packed `k`, for each row.
        result_index: if compacted, the kernel's row for each row of `q`.
    """

    cu_seqlens_q: torch.Tensor
    cu_seqlens_k: torch.Tensor
    kv_lens: torch.Tensor
    page_table: torch.Tensor
    is_masked: torch.Tensor
    query_index: torch.Tensor
    key_index: torch.Tensor
    result_index: torch.Tensor

    def __init__(
        self,
        spec: AttentionSpec,
        capacity: Capacity,
        *,
        block_size: int,
        page_size: int,
        key_rows: int,
        is_decode: bool,
        is_compacted: bool,
    ) -> None:
        self._visibility, self._capacity = Visibility.of(spec), capacity
        self._block_size, self._page_size, self._key_rows = block_size, page_size, key_rows
        self.is_decode, self.is_compacted = is_decode, is_compacted
        self._max_query_len = 1 if is_decode else max(capacity.max_query_len, 2)
        in_window = self._visibility.window_left + capacity.max_query_len + page_size
        self._max_paged_len = min(capacity.max_kv_len, in_window)

    @torch.inference_mode()
    def fill(
        self, starts: torch.Tensor, kv_lens: torch.Tensor, block_tables: torch.Tensor | None
    ) -> None:
        room = self._capacity
        starts = starts.clamp(0, room.tokens).cummax(0).values
        keys, ends = kv_lens.clamp(0, room.max_kv_len), starts[1:]
        # These many of each sequence's last rows see a key.
        seeing = torch.minimum(starts.diff(), keys + self._visibility.window_right)
        seeing = seeing.clamp(max=room.max_query_len) * (keys > 0)
        firsts = ends - seeing
        rows, owners = _owners(starts, room.tokens)
        self._keep("is_masked", (rows < firsts[owners]) | (rows >= ends[owners]))

        first_keys, sequences = _starts(keys)[:-1], torch.arange(len(keys), device=keys.device)
        keys = torch.where(seeing > 0, keys, int(self.is_decode or self.is_compacted))
        if self.is_decode:
            keys, sequences = torch.where(self.is_masked, 1, keys[owners]), owners
            seeing = torch.ones_like(keys)
            starts = _starts(seeing)
        elif self.is_compacted:
            starts = _starts(seeing.clamp(min=1))
            self._keep("query_index", _index(firsts, starts, room.tokens + room.sequences))
            self._keep("result_index", (rows + (starts[:-1] - firsts)[owners]).clamp(min=0))
        if block_tables is not None:
            keys = self._fill_pages(block_tables, sequences, seeing, keys)
        self._keep("cu_seqlens_q", starts)
        self._keep("kv_lens", keys)
        self._keep("cu_seqlens_k", _starts(keys))
        if block_tables is None:
            # Kernels read past a sequence's end, so its last key stands in for the rows there.
            index = _index(first_keys, self.cu_seqlens_k, self._key_rows + room.sequences)
            last = ((first_keys + keys) * (seeing > 0)).max() - 1
            self._keep("key_index", torch.minimum(index, last).clamp(min=0))

    def tables(self, rows: int, pages: int | None) -> VarlenTables:
        """For a `q` of this many rows, before compaction, and a cache of this many pages."""
        count = rows if self.is_decode else self._capacity.sequences
        starts = self.cu_seqlens_q[: count + 1]
        if not self.is_decode and rows < self._capacity.tokens:
            if self.is_compacted:
                most = torch.arange(rows, rows + count + 1, dtype=torch.int32, device=starts.device)
                starts = torch.minimum(starts, most)
            else:
                starts = starts.clamp(max=rows)
        return VarlenTables(
            starts,
            self.cu_seqlens_k[: count + 1],
            self.kv_lens[:count],
            None if pages is None else self.page_table[:count].clamp(0, pages - 1),
            self._max_query_len,
            self._capacity.max_kv_len if pages is None else self._max_paged_len,
        )

    def _fill_pages(
        self,
        block_tables: torch.Tensor,
        sequences: torch.Tensor,
        queries: torch.Tensor,
        keys: torch.Tensor,
    ) -> torch.Tensor:
        """Drops the pages behind the window, which may be freed, and gives the lengths left."""
        size, parts = self._page_size, self._block_size // self._page_size
        dropped = self._visibility.first_key(keys - queries.clamp(min=1)) // size
        last = (keys - 1).clamp(min=0) // size
        width = cdiv(self._max_paged_len, size)
        columns = torch.arange(width, dtype=torch.int32, device=keys.device) + dropped[:, None]
        columns = torch.minimum(columns, last[:, None])  # padding repeats the last page
        if parts == 1:
            pages = block_tables[sequences[:, None], columns]
        else:
            pages = block_tables[sequences[:, None], columns // parts] * parts + columns % parts
        self._keep("page_table", pages)
        return keys - dropped * size

    def _keep(self, name: str, values: torch.Tensor) -> None:
        if name in vars(self):
            getattr(self, name).copy_(values)
        else:
            setattr(self, name, values.contiguous())


def _starts(counts: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.pad(counts.cumsum(0, dtype=torch.int32), (1, 0))


def _owners(starts: torch.Tensor, count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The first rows, and the sequence of each. One that has none gets the nearest."""
    rows = torch.arange(count, dtype=torch.int32, device=starts.device)
    return rows, torch.searchsorted(starts[1:], rows, right=True).clamp(max=len(starts) - 2)


def _index(firsts: torch.Tensor, starts: torch.Tensor, count: int) -> torch.Tensor:
    """The rows to gather so that the run which begins at `firsts[i]` moves to `starts[i]`."""
    rows, owners = _owners(starts, count)
    return rows + (firsts - starts[:-1])[owners]

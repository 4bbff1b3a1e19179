"""A batch checked against its spec, with the index arithmetic that every backend needs."""

from functools import cached_property

import numpy as np
import torch

from accel.attn.batch import MAX_TOKENS, Batch, Capacity
from accel.attn.cache import check_distinct
from accel.attn.checks import check_is_tensor
from accel.attn.shape import Shape
from accel.attn.spec import AttentionSpec, Layout
from accel.attn.tables import BlockTables, Ints, offsets, ranges
from accel.attn.tensors import upload
from accel.errors import InvalidInputError


class Step:
    """Immutable once made. Arrays have one entry per sequence unless they say otherwise.

    Attributes:
        query_lens, kv_lens, new_kv_lens: the batch's lengths with their defaults filled in.
        total_queries, total_new_keys: their sums, which are the exact row counts of `run`.
        num_tokens, num_kv_tokens: those row counts as a capacity rounds them up.
        tables: the block tables, if paged.
        first_blocks, end_blocks: the range of each table that attention may read.
        device_kv_lens: the exact lengths, if only the device knows them.
        last_block: the largest block id in use, or -1 if none is or the host cannot know.
    """

    def __init__(
        self,
        spec: AttentionSpec,
        batch: Batch,
        *,
        block_size: int,
        device: torch.device,
        device_is_host: bool,
        capacity: Capacity | None = None,
        num_kv_tokens: int | None = None,
    ) -> None:
        _check_fields(spec, batch)
        self.spec, self.block_size, self.device, self.capacity = spec, block_size, device, capacity
        query_lens = batch.query_lens
        kv_lens = query_lens if batch.kv_lens is None else batch.kv_lens
        self.device_kv_lens: torch.Tensor | None = None
        if batch.device_kv_lens is not None:
            check_is_tensor("device_kv_lens", batch.device_kv_lens, device)
            if device_is_host:
                kv_lens = _exact_lens(batch.device_kv_lens, kv_lens)

        self.query_lens = np.fromiter(query_lens, np.int64, len(query_lens))
        self.kv_lens = np.fromiter(kv_lens, np.int64, len(kv_lens))
        self.new_kv_lens, self.total_new_keys = self._new_keys(batch, kv_lens)
        self.total_queries = sum(query_lens)
        self.max_query_len = max(query_lens, default=0)
        self.max_kv_len = max(kv_lens, default=0)
        self.num_tokens, self.num_kv_tokens = self._row_counts(num_kv_tokens)

        if batch.device_kv_lens is not None and not device_is_host:
            # Clamping makes the copy that a plan owns, and keeps kernels inside the tables.
            exact = batch.device_kv_lens.clamp(min=0)
            self.device_kv_lens = torch.minimum(exact, upload(self.kv_lens, device))
        self.last_block = -1
        self.has_device_values = self.device_kv_lens is not None
        if spec.layout is Layout.PAGED:
            self._take_tables(batch.block_tables or BlockTables.of([]))

    def _new_keys(self, batch: Batch, kv_lens: tuple[int, ...]) -> tuple[Ints, int]:
        given = batch.new_kv_lens
        if self.spec.layout is Layout.PACKED:
            if given not in (None, kv_lens):
                raise InvalidInputError(
                    "new_kv_lens must equal kv_lens or be left out: packed attention has no cache"
                )
            return self.kv_lens, sum(kv_lens)
        if given is None:
            new = np.minimum(self.query_lens, self.kv_lens)
            return new, int(new.sum())
        new, total = np.fromiter(given, np.int64, len(given)), sum(given)
        if total and (i := _first(new > self.kv_lens)) is not None:
            raise InvalidInputError(
                f"new_kv_lens[{i}] is {new[i]} but kv_lens[{i}] is {kv_lens[i]}; "
                "kv_lens counts the new keys too"
            )
        return new, total

    def _row_counts(self, fixed_kv_rows: int | None) -> tuple[int, int]:
        capacity, queries, keys = self.capacity, self.total_queries, self.total_new_keys
        if max(queries, keys) > MAX_TOKENS:
            raise InvalidInputError(
                f"the batch has {max(queries, keys)} tokens, past the limit of {MAX_TOKENS} a step"
            )
        if capacity is None:
            return queries, keys
        if fixed_kv_rows is None:
            one_key_per_query = not self.spec.is_cross and keys <= queries
            most_keys = min(capacity.sequences * capacity.max_kv_len, MAX_TOKENS)
            fixed_kv_rows = capacity.tokens if one_key_per_query else most_keys
        for name, needed, room in (
            ("sequences", len(self.query_lens), capacity.sequences),
            ("tokens", queries, capacity.tokens),
            ("max_query_len", self.max_query_len, capacity.max_query_len),
            ("max_kv_len", self.max_kv_len, capacity.max_kv_len),
            ("num_kv_tokens", keys, fixed_kv_rows),
        ):
            if needed > room:
                raise InvalidInputError(
                    f"the batch needs {name}={needed}, over the plan's capacity of {room}"
                )
        return capacity.tokens, fixed_kv_rows

    def _take_tables(self, tables: BlockTables) -> None:
        self.end_blocks = (self.kv_lens + (self.block_size - 1)) // self.block_size
        self.first_blocks = self.first_keys // self.block_size
        if (i := _first(self.end_blocks > tables.widths)) is not None:
            raise InvalidInputError(
                f"block_tables[{i}] has {tables.widths[i]} blocks, but kv_lens[{i}] = "
                f"{self.kv_lens[i]} needs {self.end_blocks[i]} blocks of {self.block_size}"
            )
        self.tables = tables
        if isinstance(tables.ids, torch.Tensor):
            check_is_tensor("block_tables", tables.ids, self.device)
            ids = tables.ids.to(torch.int32, copy=True, memory_format=torch.contiguous_format)
            self.tables = BlockTables(ids.view(-1), tables.starts, tables.widths)
            self.has_device_values = True
            return
        self.last_block = self._largest_block_read(tables.ids)
        if self.total_new_keys and not self.has_device_values:
            written = self.host_slots[self.host_slots >= 0]
            check_distinct("block_tables (as cache slots)", written)
            self.last_block = max(self.last_block, int(written.max(initial=-1)) // self.block_size)

    def _largest_block_read(self, ids: Ints) -> int:
        begins = self.tables.starts + self.first_blocks
        ends = self.tables.starts + self.end_blocks
        bounds = np.array([begins, ends]).T[ends > begins].ravel()
        if not len(bounds):
            return -1
        # Seen as unsigned, a negative id is the largest, so one pass checks both limits.
        unsigned = ids[: bounds[-1]].view(np.uint32)
        largest = max(np.maximum.reduceat(unsigned, bounds[:-1])[::2].tolist())
        if largest < 2**31:
            return int(largest)
        at = next(at for at in ranges(begins, ends - begins) if ids[at] < 0)
        i = int(np.searchsorted(ends, at, side="right"))
        raise InvalidInputError(
            f"block_tables[{i}][{at - self.tables.starts[i]}] is {ids[at]}, but kv_lens[{i}] = "
            f"{self.kv_lens[i]} reads that block; only blocks that are never read may be -1"
        )

    @property
    def shape(self) -> Shape:
        if fixed := self.capacity:
            sizes = fixed.sequences, fixed.max_query_len, fixed.max_kv_len
        else:
            sizes = len(self.query_lens), self.max_query_len, self.max_kv_len
        return Shape(*sizes, has_device_values=self.has_device_values, has_capacity=bool(fixed))

    @property
    def first_keys(self) -> Ints:
        """The first key that any query of the sequence sees."""
        if self.spec.window is None:
            return np.zeros(len(self.kv_lens), np.int64)
        reach = min(self.spec.window, MAX_TOKENS) - 1
        return np.maximum(self.kv_lens - self.query_lens - reach, 0)

    @cached_property
    def query_starts(self) -> Ints:
        """Each sequence's first query row, then the total."""
        return offsets(self.query_lens)

    @cached_property
    def host_slots(self) -> Ints:
        """The cache slot of each new key; -1 where its block lies behind the window and is -1."""
        keys = ranges(self.kv_lens - self.new_kv_lens, self.new_kv_lens)
        columns, within = np.divmod(keys, self.block_size)
        blocks = self.tables.ids[self.tables.starts.repeat(self.new_kv_lens) + columns]
        return np.maximum(np.asarray(blocks, np.int64) * self.block_size + within, -1)

    @cached_property
    def device_block_ids(self) -> torch.Tensor:
        ids = self.tables.ids
        return ids if isinstance(ids, torch.Tensor) else upload(ids, self.device)

    @cached_property
    def positions(self) -> torch.Tensor:
        """`[num_tokens]`: each query's position among its sequence's keys; 0 for padding."""
        return _pad(self._last_indices(self.query_lens), self.num_tokens, 0)

    @cached_property
    def slots(self) -> torch.Tensor:
        """`[num_kv_tokens]`: each new key's cache slot; -1 for padding, and without a cache."""
        if self.spec.layout is not Layout.PAGED or not self.total_new_keys:
            return torch.full((self.num_kv_tokens,), -1, device=self.device)
        if not self.has_device_values:
            return _pad(upload(self.host_slots.copy(), self.device), self.num_kv_tokens, -1)
        keys = self._last_indices(self.new_kv_lens)
        starts = upload(self.tables.starts.repeat(self.new_kv_lens), self.device)
        blocks = self.device_block_ids[starts + keys.clamp(min=0) // self.block_size].long()
        slots = blocks * self.block_size + keys % self.block_size
        return _pad(torch.where((keys >= 0) & (blocks >= 0), slots, -1), self.num_kv_tokens, -1)

    def _last_indices(self, counts: Ints) -> torch.Tensor:
        """The indices of each sequence's last `count` keys, end to end."""
        if self.device_kv_lens is None:
            return upload(ranges(self.kv_lens - counts, counts), self.device)
        owners = upload(np.arange(len(counts)).repeat(counts), self.device)
        return self.device_kv_lens[owners] + upload(ranges(-counts, counts), self.device)


def _check_fields(spec: AttentionSpec, batch: Batch) -> None:
    if not isinstance(batch, Batch):
        raise InvalidInputError(f"batch must be an accel.Batch, got {type(batch).__name__}")
    if spec.layout is Layout.PAGED:
        required = ["kv_lens", "block_tables"] + ["new_kv_lens"] * spec.is_cross
    else:
        required = ["kv_lens"] * spec.is_cross
        for name in ("block_tables", "device_kv_lens"):
            if getattr(batch, name) is not None:
                raise InvalidInputError(f"{name} needs layout='paged', got '{spec.layout}'")
    for name in required:
        if getattr(batch, name) is None and batch.query_lens:
            raise InvalidInputError(f"{spec.layout} {spec.attn_type} attention needs {name}")


def _exact_lens(exact: torch.Tensor, bounds: tuple[int, ...]) -> tuple[int, ...]:
    lens = tuple(exact.tolist())
    for i, (length, bound) in enumerate(zip(lens, bounds, strict=True)):
        if not 0 <= length <= bound:
            raise InvalidInputError(
                f"device_kv_lens[{i}] is {length}; it must lie from 0 to kv_lens[{i}] = {bound}"
            )
    return lens


def _first(faults: Ints) -> int | None:
    return int(faults.argmax()) if np.count_nonzero(faults) else None


def _pad(values: torch.Tensor, length: int, filler: int) -> torch.Tensor:
    if len(values) == length:
        return values
    return torch.nn.functional.pad(values, (0, length - len(values)), value=filler)

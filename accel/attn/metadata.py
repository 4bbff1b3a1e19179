"""A batch checked against its spec, with the index arithmetic that every backend needs."""

from functools import cached_property
from typing import Any

import numpy as np
import torch

from accel.attn.batch import MAX_TOKENS, Batch, Capacity, Counts
from accel.attn.cache import CacheFormat, check_distinct
from accel.attn.descriptor import BatchDescriptor
from accel.attn.mask import Spans, Visibility
from accel.attn.spec import AttentionSpec, Layout
from accel.attn.tables import MAX_SLOTS, BlockTables
from accel.errors import InvalidInputError
from accel.utils.checks import check_is_tensor
from accel.utils.index import Ints, largest, ragged_arange
from accel.utils.tensors import to_device
from accel.utils.validate import MAX_ENTRIES, check_count


class AttentionMetadata:
    """Immutable once made. Arrays have one entry per sequence unless they say otherwise.

    Attributes:
        query_lens, kv_lens, new_kv_lens: the batch's lengths with their defaults filled in.
        total_queries, total_keys, total_new_keys: their sums. `run` takes the first and the last
            as its exact row counts.
        num_tokens, num_kv_tokens: those row counts as a capacity rounds them up.
        tables: the block tables, if paged.
        device_kv_lens: the exact lengths, if only the device knows them.
        block_bound: an upper bound on `last_block` that is quicker to find.
        spans: the batch's spans, if it has any.
    """

    spans: Spans | None = None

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
        if batch.spans and any(batch.spans):
            self.spans = Spans(batch.spans)
        queries, keys, new_keys = batch._counts
        keys = keys or queries
        self.device_kv_lens: torch.Tensor | None = None
        if batch.device_kv_lens is not None:
            check_is_tensor("device_kv_lens", batch.device_kv_lens, device)
            if device_is_host:
                keys = _exact_lens(batch.device_kv_lens, keys)

        self._queries, self.query_lens, self.kv_lens = queries, queries.array, keys.array
        self.total_queries, self.total_keys = queries.total, keys.total
        self.max_query_len, self.max_kv_len = queries.most, keys.most
        self.new_kv_lens, self.total_new_keys = self._new_keys(keys, new_keys)
        self.num_tokens, self.num_kv_tokens = self._row_counts(num_kv_tokens)

        if batch.device_kv_lens is not None and not device_is_host:
            # Clamping makes the copy that a plan owns, and keeps kernels inside the tables.
            exact = batch.device_kv_lens.clamp(min=0)
            self.device_kv_lens = torch.minimum(exact, to_device(self.kv_lens, device))
        self.block_bound = -1
        self.has_device_values = self.device_kv_lens is not None
        if spec.layout is Layout.PAGED:
            self._take_tables(batch.block_tables or BlockTables.of([]))
        self._descriptor = self._describe()

    def _new_keys(self, keys: Counts, given: Counts | None) -> tuple[Ints, int]:
        if self.spec.layout is Layout.PACKED:
            if given is not None and given.values != keys.values:
                raise InvalidInputError(
                    "new_kv_lens must equal kv_lens or be left out: packed attention has no cache"
                )
            return keys.array, keys.total
        if given is None:
            if not np.count_nonzero(self.query_lens > self.kv_lens):
                return self.query_lens, self.total_queries
            new = np.minimum(self.query_lens, self.kv_lens)
            return new, int(new.sum())
        new, total = given.array, given.total
        if total and (i := _first(new > self.kv_lens)) is not None:
            raise InvalidInputError(
                f"new_kv_lens[{i}] is {new[i]} but kv_lens[{i}] is {keys.values[i]}; "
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
            if self.spec.layout is Layout.PAGED:
                entries = capacity.sequences * -(-capacity.max_kv_len // self.block_size)
                check_count("a block table of this capacity", entries, MAX_ENTRIES)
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
        may_be_short = self.max_kv_len > tables.least_width * self.block_size
        if may_be_short and (i := _first(self.end_blocks > tables.widths)) is not None:
            raise InvalidInputError(
                f"block_tables[{i}] has {tables.widths[i]} blocks, but kv_lens[{i}] = "
                f"{self.kv_lens[i]} needs {self.end_blocks[i]} blocks of {self.block_size}"
            )
        self.tables = tables
        if not isinstance(tables.ids, np.ndarray):
            check_is_tensor("block_tables", tables.ids, self.device)
            ids = tables.ids.to(torch.int32, copy=True, memory_format=torch.contiguous_format)
            self.tables = BlockTables(ids.view(-1), tables.starts, tables.widths)
            self.has_device_values = True
            return
        # Seen as unsigned, a negative id is the largest, so one pass checks both limits.
        if len(tables.ids):
            self.block_bound = largest(tables.ids.view(np.uint32))
        if self.block_bound > MAX_SLOTS:
            self.block_bound = self.last_block
        if self.total_new_keys and self.device_kv_lens is None:
            written = self.slot_mapping_cpu
            if _forgets_keys(self.spec):
                written = written[written >= 0]
            check_distinct("block_tables (as cache slots)", written)

    @cached_property
    def end_blocks(self) -> Ints:
        return (self.kv_lens + (self.block_size - 1)) // self.block_size

    @cached_property
    def first_blocks(self) -> Ints:
        """Attention may read each table from here to `end_blocks`.

        With device values nobody has checked that range, and it may hold -1 behind a window.
        """
        return self.first_keys // self.block_size

    @cached_property
    def last_block(self) -> int:
        """The largest block id in use, or -1 if none is or the host cannot know."""
        if self.block_bound < 0 or not isinstance(ids := self.tables.ids, np.ndarray):
            return -1
        read = self._largest_block_read(ids, self._window_starts() // self.block_size)
        if self.device_kv_lens is not None:
            # A length below its bound moves the window back, onto blocks that may not be -1.
            return self._largest_block_read(ids.clip(min=0), self.first_blocks)
        if self.total_new_keys and _forgets_keys(self.spec):  # it may be written, and not read
            return max(read, int(self.slot_mapping_cpu.max()) // self.block_size)
        return read

    def _largest_block_read(self, ids: Ints, first_blocks: Ints) -> int:
        if not self.max_kv_len:
            return -1
        begins = self.tables.starts + first_blocks
        ends = self.tables.starts + self.end_blocks
        bounds = np.empty((len(ends), 2), np.int64)
        bounds[:, 0], bounds[:, 1] = begins, ends
        if np.count_nonzero(is_read := ends > begins) < len(ends):
            bounds = bounds[is_read]
        if not len(edges := bounds.ravel()):
            return -1
        unsigned = ids[: edges[-1]].view(np.uint32)
        block = largest(np.maximum.reduceat(unsigned, edges[:-1])[::2])
        if block <= MAX_SLOTS:
            return block
        at = next(at for at in ragged_arange(begins, ends - begins) if ids[at] < 0)
        i = int(np.searchsorted(ends, at, side="right"))
        raise InvalidInputError(
            f"block_tables[{i}][{at - self.tables.starts[i]}] is {ids[at]}, but kv_lens[{i}] = "
            f"{self.kv_lens[i]} reads that block; only blocks that are never read may be -1"
        )

    def check_blocks(self, num_blocks: int) -> None:
        """Refuses host tables that name a block outside a cache of this size."""
        if self.block_bound >= num_blocks and self.last_block >= num_blocks:
            raise InvalidInputError(
                f"block_tables names block {self.last_block}, but the cache has {num_blocks} blocks"
            )

    @property
    def visibility(self) -> Visibility:
        return Visibility.of(self.spec)

    @property
    def cache_format(self) -> CacheFormat:
        return CacheFormat.of(self.spec, self.block_size, self.device)

    @property
    def descriptor(self) -> BatchDescriptor:
        return self._descriptor

    def _describe(self) -> BatchDescriptor:
        if fixed := self.capacity:
            sizes = fixed.sequences, fixed.max_query_len, fixed.max_kv_len
        else:
            sizes = len(self.query_lens), self.max_query_len, self.max_kv_len
        return BatchDescriptor(
            *sizes,
            has_device_values=self.has_device_values,
            has_capacity=fixed is not None,
            has_only_device_tables=self.has_device_values and self.device_kv_lens is None,
        )

    @property
    def first_keys(self) -> Ints:
        """No query of the sequence sees an earlier key."""
        if self.device_kv_lens is not None:
            return np.zeros(len(self.kv_lens), np.int64)
        return self._window_starts()

    def _window_starts(self) -> Ints:
        if not _forgets_keys(self.spec):
            return np.zeros(len(self.kv_lens), np.int64)
        positions, span_starts = self.kv_lens - self.query_lens, None
        if self.spans is not None:
            span_starts, _ = self.spans.around(np.arange(len(positions)), positions)
        return self.visibility.first_key(positions, span_starts)

    @cached_property
    def query_sequences(self) -> Ints:
        """`[total_queries]`: the sequence that owns each query."""
        return np.arange(len(self.query_lens)).repeat(self.query_lens)

    @cached_property
    def key_ranges_cpu(self) -> tuple[Ints, Ints]:
        """`[total_queries]` each: a query's first key and the end, if the host has the lengths.

        They hold causality, the window, the chunk and spans.
        """
        positions = ragged_arange(self.kv_lens - self.query_lens, self.query_lens)
        return self._key_ranges(self.query_sequences, positions, self.kv_lens)

    @cached_property
    def key_ranges(self) -> tuple[torch.Tensor, torch.Tensor]:
        """The same on the device, wherever the lengths are."""
        if self.device_kv_lens is None:
            first, end = self.key_ranges_cpu
            return to_device(first, self.device), to_device(end, self.device)
        sequences = to_device(self.query_sequences, self.device)
        positions = self.positions[: self.total_queries]
        return self._key_ranges(sequences, positions, self.device_kv_lens)

    def _key_ranges(self, sequences: Any, positions: Any, kv_lens: Any) -> tuple[Any, Any]:
        spans = () if self.spans is None else self.spans.around(sequences, positions)
        return self.visibility.key_range(positions, kv_lens[sequences], *spans)

    @property
    def cu_seqlens_q(self) -> Ints:
        """Each sequence's first query row, then the total."""
        return self._queries.starts

    @cached_property
    def slot_mapping_cpu(self) -> Ints:
        """The cache slot of each new key; -1 where its block lies behind the window and is -1."""
        new, starts, size = self.new_kv_lens, self.tables.starts, self.block_size
        keys = self.kv_lens - new
        if not self.total_new_keys == len(new) == np.count_nonzero(new):  # else one key each
            keys, starts = ragged_arange(keys, new), starts.repeat(new)
        columns = keys // size
        blocks = np.asarray(self.tables.ids[starts + columns])
        return np.maximum((blocks - columns) * size + keys, -1)

    def block_ids_cpu(self, sequences: Ints, columns: Ints) -> Ints:
        """Entries of block tables that the host holds. The two indices broadcast."""
        return np.asarray(self.tables.ids)[self.tables.starts[sequences] + columns]

    def block_ids(self, sequences: Ints, columns: Ints) -> torch.Tensor:
        """The same entries on the device, wherever the tables are."""
        if isinstance(ids := self.tables.ids, np.ndarray):
            return to_device(self.block_ids_cpu(sequences, columns), self.device)
        return ids[to_device(self.tables.starts[sequences] + columns, self.device)]

    @cached_property
    def device_block_ids(self) -> torch.Tensor:
        ids = self.tables.ids
        return ids if isinstance(ids, torch.Tensor) else to_device(ids, self.device)

    @cached_property
    def positions(self) -> torch.Tensor:
        """`[num_tokens]`: each query's position among its sequence's keys; 0 for padding."""
        return _pad(self._last_indices(self.query_lens), self.num_tokens, 0)

    @cached_property
    def slot_mapping(self) -> torch.Tensor:
        """`[num_kv_tokens]`: each new key's cache slot; -1 for padding, and without a cache."""
        if self.spec.layout is not Layout.PAGED or not self.total_new_keys:
            return torch.full((self.num_kv_tokens,), -1, device=self.device)
        if not self.has_device_values:
            return _pad(
                to_device(self.slot_mapping_cpu.copy(), self.device), self.num_kv_tokens, -1
            )
        keys = self._last_indices(self.new_kv_lens)
        starts = to_device(self.tables.starts.repeat(self.new_kv_lens), self.device)
        blocks = self.device_block_ids[starts + keys.clamp(min=0) // self.block_size].long()
        slots = blocks * self.block_size + keys % self.block_size
        return _pad(torch.where((keys >= 0) & (blocks >= 0), slots, -1), self.num_kv_tokens, -1)

    def indices(self) -> torch.Tensor:
        """`positions` and then `slot_mapping`. Host values go to the device in one copy."""
        if self.has_device_values:
            return torch.cat([self.positions, self.slot_mapping])
        rows, queries = self.num_tokens, self.query_lens
        both, firsts = np.zeros(rows + self.num_kv_tokens, np.int64), self.kv_lens - queries
        is_one_each = self.max_query_len == 1 and self.total_queries == len(queries)
        both[: self.total_queries] = firsts if is_one_each else ragged_arange(firsts, queries)
        both[rows:] = -1
        if self.spec.layout is Layout.PAGED and self.total_new_keys:
            both[rows : rows + self.total_new_keys] = self.slot_mapping_cpu
        return to_device(both, self.device)

    def _last_indices(self, counts: Ints) -> torch.Tensor:
        """The indices of each sequence's last `count` keys, end to end."""
        if self.device_kv_lens is None:
            return to_device(ragged_arange(self.kv_lens - counts, counts), self.device)
        owners = to_device(np.arange(len(counts)).repeat(counts), self.device)
        return self.device_kv_lens[owners] + to_device(ragged_arange(-counts, counts), self.device)


def _check_fields(spec: AttentionSpec, batch: Batch) -> None:
    if not isinstance(batch, Batch):
        raise InvalidInputError(f"batch must be an accel.Batch, got {type(batch).__name__}")
    if batch.spans is not None:
        check_spans_declared(spec, batch)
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


def check_spans_declared(spec: AttentionSpec, batch: Batch) -> None:
    if any(batch.spans or ()) and not spec.has_spans:
        raise InvalidInputError("spans were given, but the spec does not declare has_spans=True")


def _forgets_keys(spec: AttentionSpec) -> bool:
    return spec.window is not None or spec.chunk is not None


def _exact_lens(exact: torch.Tensor, bounds: Counts) -> Counts:
    lens = exact.tolist()
    for i, (length, bound) in enumerate(zip(lens, bounds.values, strict=True)):
        if not 0 <= length <= bound:
            raise InvalidInputError(
                f"device_kv_lens[{i}] is {length}; it must lie from 0 to kv_lens[{i}] = {bound}"
            )
    return Counts.of("device_kv_lens", lens)


def _first(faults: Ints) -> int | None:
    return int(faults.argmax()) if np.count_nonzero(faults) else None


def _pad(values: torch.Tensor, length: int, filler: int) -> torch.Tensor:
    if len(values) == length:
        return values
    return torch.nn.functional.pad(values, (0, length - len(values)), value=filler)

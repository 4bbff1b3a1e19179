"""A step's schedule on the device: one buffer of int32, sent in one copy."""

from functools import cached_property, partial

import numpy as np
import torch

from accel.attn.batch import MAX_TOKENS
from accel.attn.metadata import AttentionMetadata
from accel.attn.spec import Layout
from accel.errors import InvalidInputError
from accel.kernels.runtime import DeviceRuntime
from accel.kernels.schedule import mixed, query_rows, stream_k
from accel.kernels.schedule.cascade import Cascade, find_cascade, may_share
from accel.kernels.schedule.host import bounds, schedule
from accel.kernels.schedule.query_rows import QUERY_INTS, has_query_rows
from accel.kernels.schedule.stream_k import SEQUENCE_INTS, CtaGroups
from accel.kernels.schedule.tiles import (
    COMBINE_INTS,
    KEY_END,
    POSITION,
    SEQUENCE,
    TILE_INTS,
    Geometry,
    Schedule,
)
from accel.utils.index import Ints, cdiv, indptr, ragged_arange
from accel.utils.tensors import to_device

# The header. Rows of q before FIRST_TOKEN, and from END_TOKEN on, are cleared by the last kernel.
NUM_TILES, NUM_COMBINES, SWIZZLE_HEADS, RANGE_TILES, FIRST_TOKEN, END_TOKEN = range(6)
MAX_QUERIES = 6  # of a sequence
STAGGERED_JOBS, TILE_CTAS = 7, 8
HEADER_INTS = 16
SLICE_INTS = 256  # taking one sequence's blocks apart costs as much as copying this many
FREE_INTS = 1 << 13  # of padding, which cost less to copy than to leave out
_captured: set[torch.Tensor] = set()  # a graph may outlive its plan, and nothing tells us its end


class WorkList:
    """The buffer holds a header, work tiles, combines, query rows and, for stream-K, sequences.

    Attributes:
        max_tiles, max_combines, max_partials, max_sequences: enough to size grids and scratch by.
        combines_at, sequences_at: where those parts begin, in ints.
        query_rows_at: the same, a multiple of 4; or 0 if the spec has neither spans nor a tree.
        size: the buffer's length.
    """

    buffer: torch.Tensor
    address: int
    size: int

    def __init__(self, runtime: DeviceRuntime) -> None:
        self._runtime = runtime
        self._streams: set[int] = set()

    def use_on(self, stream: int) -> None:
        """Call before launching a kernel that reads the buffer, with the current stream."""
        if self._runtime.is_capturing():
            _captured.add(self.buffer)
        elif stream not in self._streams:
            self._streams.add(stream)
            self._runtime.wait_for(self._filled_on, self.buffer)

    def _begin_fill(self) -> int:
        """Gives the current stream, ordered after the kernels that read the last step's list."""
        stream = self._runtime.current_stream()
        for other in self._streams:
            if other != stream:
                self._runtime.wait_for(other, self.buffer)
        self._filled_on, self._streams = stream, {stream}
        return stream

    def _lay_out(
        self, tiles: int, combines: int, partials: int, sequences: int | None, rows: int
    ) -> int:
        """Gives where the parts end. `sequences` is `None` without stream-K."""
        self.max_tiles, self.max_combines, self.max_partials = tiles, combines, partials
        self.max_sequences = sequences or 0
        self.combines_at = HEADER_INTS + tiles * TILE_INTS
        rows_at = self.combines_at + combines * COMBINE_INTS
        self.query_rows_at, self.sequences_at = rows and rows_at, rows_at + rows * QUERY_INTS
        return self.sequences_at + (0 if sequences is None else (sequences + 1) * SEQUENCE_INTS)

    def _allocate(self, size: int) -> None:
        self.buffer = torch.empty(size, dtype=torch.int32, device=self._runtime.device)
        self.size, self.address = size, self.buffer.data_ptr()


class HostWorkList(WorkList):
    """Scheduled on the host. The new keys' slots and the block table follow in the same buffer.

    With a capacity its address and layout never change, and kernels read counts from the header.
    Given `groups`, a step of up to `decode_queries` queries a sequence, and no shared prefix, is
    divided by stream-K. A step of more may have its decodes divided so, if the host knows all of
    it and it has no capacity. With no `geometry` there is no tile kernel, and every step is.

    Attributes:
        schedule, cascade: the latest step's.
        slots_at, block_table_at: where those parts begin, in ints.
    """

    def __init__(
        self,
        runtime: DeviceRuntime,
        metadata: AttentionMetadata,
        geometry: Geometry | None,
        groups: CtaGroups | None = None,
        decode_queries: int = MAX_TOKENS,
    ) -> None:
        super().__init__(runtime)
        self._geometry, self._groups, self._decode_queries = geometry, groups, decode_queries
        self._is_laid_out = False
        self.update(metadata)

    @cached_property
    def slot_mapping(self) -> torch.Tensor:
        return self.buffer[self.slots_at : self.block_table_at]

    @property
    def block_table_address(self) -> int:
        return self.address + 4 * self.block_table_at

    def update(self, metadata: AttentionMetadata) -> None:
        if self._runtime.is_capturing():
            raise InvalidInputError(
                "a plan cannot be made or updated while a graph is captured; "
                "plan with a capacity first, and capture plan.run alone"
            )
        ids, offsets = _kv_offsets(metadata)
        cascade = self._geometry and find_cascade(metadata, self._geometry)
        planned = self._schedule(metadata, offsets, cascade)
        if not self._is_laid_out:
            self._make_room(metadata, planned, len(ids))
        assert planned.tiles.shape[1] <= self.max_tiles
        assert planned.num_partials <= self.max_partials

        host_ids = ids if isinstance(ids, np.ndarray) else offsets[:0]
        fill, used = (
            partial(self._fill, metadata, planned, host_ids),
            self.block_table_at + len(host_ids),
        )
        self._runtime.upload(fill, used, self.buffer, self._begin_fill())
        self.schedule, self.cascade, self._is_laid_out = planned, cascade, True
        if metadata.has_device_values:
            self._add_device_values(metadata, ids)

    def _schedule(
        self, metadata: AttentionMetadata, offsets: Ints, cascade: Cascade | None
    ) -> Schedule:
        geometry, groups = self._geometry, None if cascade else self._groups
        if groups and metadata.max_query_len <= self._decode_queries:
            return stream_k.schedule(metadata, groups, offsets)
        assert geometry
        if groups:
            return mixed.schedule(metadata, geometry, groups, self._decode_queries, offsets)
        return schedule(metadata, geometry, offsets, cascade)

    def _make_room(self, metadata: AttentionMetadata, planned: Schedule, ids: int) -> None:
        spec, room = metadata.spec, metadata.capacity
        is_paged, sequences = spec.layout is Layout.PAGED, len(metadata.kv_lens)
        tiles, combines = planned.tiles.shape[1], len(planned.combines)
        partials = planned.num_partials
        if room:
            ids, sequences = _block_room(metadata) * is_paged, room.sequences
            shares = may_share(spec, room.sequences, room.max_kv_len)
            if self._geometry and (shares or not self._groups):
                tiles, partials = bounds(room, spec.num_kv_heads, self._geometry)
                combines = room.tokens
        rows = metadata.num_tokens if has_query_rows(spec) else 0
        self.slots_at = self._lay_out(
            tiles, combines, partials, sequences if self._groups else None, rows
        )
        self.block_table_at = self.slots_at + metadata.num_kv_tokens * is_paged
        self._allocate(self.block_table_at + ids)

    def _fill(self, metadata: AttentionMetadata, planned: Schedule, ids: Ints, host: Ints) -> None:
        tiles, combines, sequences = planned.tiles, planned.combines, planned.sequences
        count = tiles.shape[1]
        end_token = metadata.num_tokens if sequences is None else metadata.total_queries
        host[: TILE_CTAS + 1] = (
            count, len(combines), planned.swizzle_heads, planned.range_tiles,
            0, end_token, metadata.max_query_len, planned.staggered_jobs, planned.tile_ctas,
        )  # fmt: skip
        if count:
            listed = host[HEADER_INTS : HEADER_INTS + count * TILE_INTS]
            listed.reshape(-1, TILE_INTS)[:] = tiles[:TILE_INTS].T
            host[self.combines_at : self.combines_at + combines.size] = combines.ravel()
        if self.query_rows_at:
            rows = host[self.query_rows_at : self.sequences_at].reshape(-1, QUERY_INTS)
            query_rows.fill_on_host(metadata, rows[: metadata.total_queries])
        if sequences is not None:
            end = self.sequences_at + sequences.size
            host[self.sequences_at : end] = sequences.ravel()
            if end < self.slots_at:  # those that are absent take no KV tiles and no tokens
                host[end : self.slots_at].reshape(-1, SEQUENCE_INTS)[:] = sequences[-1]
        if self.block_table_at > self.slots_at:
            host[self.slots_at : self.block_table_at] = -1
            if (count := metadata.total_new_keys) and not metadata.has_device_values:
                host[self.slots_at : self.slots_at + count] = metadata.slot_mapping_cpu
        host[self.block_table_at :] = ids

    def _add_device_values(self, metadata: AttentionMetadata, ids: Ints | torch.Tensor) -> None:
        if isinstance(ids, torch.Tensor):
            self.buffer[self.block_table_at : self.block_table_at + len(ids)] = ids
        if metadata.total_new_keys:
            slots = metadata.slot_mapping.clamp(max=2**31 - 1)
            self.buffer[self.slots_at : self.block_table_at] = slots
        if (lens := metadata.device_kv_lens) is None:
            return
        if metadata.spans is not None and self.query_rows_at:
            rows = self.buffer[self.query_rows_at : self.sequences_at].view(-1, QUERY_INTS)
            query_rows.add_spans_on_device(metadata, rows[: metadata.total_queries])
        if self._groups:
            rows = self.buffer[self.sequences_at : self.slots_at].view(-1, SEQUENCE_INTS)
            rows[: len(lens), stream_k.KV_LEN] = lens
            return
        sequences = self.schedule.tiles[SEQUENCE]
        owners = to_device(np.ascontiguousarray(sequences), metadata.device)
        exact = torch.nn.functional.pad(lens, (0, 1))[owners]
        assumed = to_device(np.append(metadata.kv_lens, 0)[sequences], metadata.device)
        tiles = self.buffer[HEADER_INTS : self.combines_at].view(-1, TILE_INTS)[: len(owners)]
        tiles[:, POSITION] += exact - assumed
        tiles[:, KEY_END] = torch.minimum(tiles[:, KEY_END], exact)


def _block_room(metadata: AttentionMetadata) -> int:
    assert metadata.capacity is not None
    return metadata.capacity.sequences * cdiv(metadata.capacity.max_kv_len, metadata.block_size)


def _kv_offsets(metadata: AttentionMetadata) -> tuple[Ints | torch.Tensor, Ints]:
    """The block ids, less their padding if there is much, and each sequence's `KV_OFFSET`."""
    if metadata.spec.layout is not Layout.PAGED:
        return metadata.kv_lens[:0], indptr(metadata.kv_lens)[:-1]
    ids, starts = metadata.tables.ids, metadata.tables.starts
    fits = metadata.capacity is None or len(ids) <= _block_room(metadata)
    if isinstance(ids, np.ndarray):
        padding = len(ids) - metadata.total_keys // metadata.block_size
        if fits and padding <= SLICE_INTS * len(starts) + FREE_INTS:
            return ids, starts
        view, spans = ids.data, zip(starts.tolist(), metadata.end_blocks.tolist(), strict=True)
        joined = b"".join([view[start : start + count] for start, count in spans])
        kept: Ints | torch.Tensor = np.frombuffer(joined, np.int32)
    elif fits:
        return ids, starts
    else:
        kept = ids[to_device(ragged_arange(starts, metadata.end_blocks), metadata.device)]
    return kept, indptr(metadata.end_blocks)[:-1]

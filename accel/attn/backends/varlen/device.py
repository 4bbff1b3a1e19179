"""For a vendor's kernel that reads its lengths on the device, and so can follow a graph."""

import logging
import math
from dataclasses import replace
from functools import cache

import numpy as np
import torch

from accel.attn.backends.varlen.backend import VarlenBackend
from accel.attn.backends.varlen.impl import Kernel
from accel.attn.backends.varlen.segments import Segments, padded_table
from accel.attn.backends.varlen.tables import TableBuilder, VarlenTables
from accel.attn.batch import Batch, Capacity
from accel.attn.cache import KVCache
from accel.attn.device_metadata import DeviceMetadata
from accel.attn.impl import AttentionImpl, DeviceImpl
from accel.attn.inputs import AttentionInputs
from accel.attn.metadata import AttentionMetadata
from accel.attn.spec import Layout
from accel.utils.index import Ints, cdiv, indptr
from accel.utils.tensors import Result, to_device

logger = logging.getLogger("accel")


class DeviceVarlenBackend(VarlenBackend):
    """A subclass supplies `table_kernel`, and may declare `DEVICE_VALUES` and `plans_on_device`.

    Attributes:
        takes_empty_sequences: of no queries or no keys, and fully masked rows. What the kernel
            gives for them is not used.
    """

    supports_capture = True
    takes_empty_sequences = False

    def table_kernel(self, tables: VarlenTables) -> Kernel:
        """As `varlen_kernel`, but it may only launch. `q` may have rows that no sequence owns."""
        raise NotImplementedError

    def varlen_kernel(self, segments: Segments, page_ids: Ints | None) -> Kernel:
        queries, keys, table = segments.query_lens, segments.kv_lens, None
        if page_ids is not None:
            table = to_device(padded_table(page_ids, cdiv(keys, self.page_size)), self.device)
        starts, key_starts, lens = map(self.int32, (indptr(queries), indptr(keys), keys))
        longest = int(queries.max()), int(keys.max())
        return self.table_kernel(VarlenTables(starts, key_starts, lens, table, *longest))

    def build_varlen(self, metadata: AttentionMetadata) -> AttentionImpl:
        if metadata.capacity is None and not metadata.has_device_values:
            return super().build_varlen(metadata)
        self.check_build(metadata.descriptor)
        self.refuse_planning_in_capture()
        return _BufferedImpl(self, metadata)

    def build_on_device(self, metadata: DeviceMetadata) -> DeviceImpl:
        self.check_build(metadata.descriptor)
        return _BorrowingImpl(self, metadata)


class _BorrowingImpl(DeviceImpl):
    def __init__(self, backend: DeviceVarlenBackend, metadata: DeviceMetadata) -> None:
        self.metadata, self._backend = metadata, backend
        self._builder = _builder(backend, metadata.capacity)
        self.refresh(None)  # makes the buffers, which a graph must not own

    def refresh(self, batch: Batch | None) -> None:
        metadata = self.metadata
        self._builder.fill(metadata.query_start_loc, metadata.kv_lens, metadata.block_tables)

    def forward(self, inputs: AttentionInputs) -> Result:
        return _attend(self._backend, self._builder, inputs)


class _BufferedImpl(AttentionImpl):
    """An ordinary step, copied to the device in the form that an engine would give."""

    def __init__(self, backend: DeviceVarlenBackend, metadata: AttentionMetadata) -> None:
        self._backend = backend
        self._room = metadata.capacity or Capacity(
            sequences=max(len(metadata.kv_lens), 1),
            tokens=max(metadata.num_tokens, 1),
            max_query_len=max(metadata.max_query_len, 1),
            max_kv_len=max(metadata.max_kv_len, 1),
        )
        self._builder = _builder(backend, self._room, metadata.num_kv_tokens)
        self._slot_mapping = torch.full((metadata.num_kv_tokens,), -1, device=metadata.device)
        tails = self._room.sequences * (metadata.block_size - 1) * backend.reads_tails
        self._tails = torch.full((tails,), -1, device=metadata.device)
        super().__init__(metadata)

    def update(self, metadata: AttentionMetadata) -> None:
        super().update(metadata)
        count, spare = len(metadata.kv_lens), (0, self._room.sequences - len(metadata.kv_lens))
        starts = self._backend.int32(np.pad(metadata.cu_seqlens_q, spare, "edge"))
        kv_lens = self._backend.int32(np.pad(metadata.kv_lens, spare))
        if metadata.device_kv_lens is not None:
            kv_lens[:count] = metadata.device_kv_lens
        if metadata.spec.layout is not Layout.PAGED:
            return self._builder.fill(starts, kv_lens, None)
        self._builder.fill(starts, kv_lens, self._block_tables())
        self._slot_mapping.copy_(metadata.slot_mapping)
        return self._find_tails()

    def store(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        writer = self._clear_and_store if len(self._tails) else None
        cache.store(k, v, self._slot_mapping, writer, cache.format.features)

    def forward(self, inputs: AttentionInputs) -> Result:
        return _attend(self._backend, self._builder, inputs)

    def _block_tables(self) -> torch.Tensor:
        metadata, room = self.metadata, self._room
        shape = room.sequences, cdiv(room.max_kv_len, metadata.block_size)
        tables = torch.zeros(shape, dtype=torch.int32, device=metadata.device)
        if len(rows := np.flatnonzero(metadata.kv_lens)):
            width = cdiv(metadata.max_kv_len, metadata.block_size)
            columns = np.minimum(np.arange(width), metadata.end_blocks[rows, None] - 1)
            ids = metadata.block_ids(rows[:, None], columns)
            tables[to_device(rows, metadata.device), :width] = ids.int()
        return tables

    def _find_tails(self) -> None:
        """The slots after each sequence's last new key, to the end of its block."""
        if not len(self._tails):
            return
        metadata, size = self.metadata, self.metadata.block_size
        new = metadata.new_kv_lens
        lasts = self._slot_mapping[to_device(indptr(new)[1:][new > 0] - 1, metadata.device), None]
        slots = lasts + torch.arange(1, size, device=metadata.device)
        slots = torch.where((lasts >= 0) & (slots // size == lasts // size), slots, -1)
        self._tails.fill_(-1)[: slots.numel()] = slots.flatten()

    def _clear_and_store(
        self, cache: KVCache, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor
    ) -> None:
        zeros = k.new_zeros(len(self._tails), *k.shape[1:])
        cache.store(zeros, zeros, self._tails)
        cache.store(k, v, slots)


def _builder(backend: DeviceVarlenBackend, room: Capacity, key_rows: int = 0) -> TableBuilder:
    is_paged = backend.spec.layout is Layout.PAGED
    fits = room.tokens <= (backend.max_sequences or room.tokens)
    is_decode = is_paged and room.max_query_len == 1 and fits
    return TableBuilder(
        backend.spec,
        room,
        block_size=backend.block_size,
        page_size=backend.page_size,
        key_rows=key_rows,
        is_decode=is_decode,
        is_compacted=not is_decode and not (is_paged and backend.takes_empty_sequences),
    )


def _attend(backend: DeviceVarlenBackend, builder: TableBuilder, inputs: AttentionInputs) -> Result:
    rows, pages = len(inputs.q), None
    if (cache := inputs.cache) is None:
        inputs = replace(inputs, k=inputs.k[builder.key_index], v=inputs.v[builder.key_index])
    else:
        pages = cache.num_blocks * (cache.block_size // backend.page_size)
        if not backend.reads_in_place(cache):
            _announce_copy(backend.name)
            inputs = replace(inputs, k=inputs.k.contiguous(), v=inputs.v.contiguous())
    tables = builder.tables(rows, pages)
    kernel = backend.table_kernel(tables)
    if builder.is_compacted:
        shown = rows + len(tables.kv_lens)
        out, lse = backend.call(
            kernel, inputs.rows(builder.query_index[:shown].clamp(max=rows - 1))
        )
        index = builder.result_index[:rows].clamp(max=shown - 1)
        out, lse = out[index], None if lse is None else lse[index]
    else:
        out, lse = backend.call(kernel, inputs)
    is_masked = builder.is_masked[:rows, None]
    with torch.inference_mode():  # the output may be the caller's
        out.masked_fill_(is_masked[..., None], 0)
    if lse is None or not backend.spec.return_lse:
        return out, None
    if inputs.sinks is None:
        return out, lse.masked_fill(is_masked, -math.inf)
    return out, torch.where(is_masked, inputs.sinks.to(lse.dtype), lse)


@cache
def _announce_copy(name: str) -> None:
    logger.warning(
        "accel copies the whole cache in each call, as %s cannot read one of these strides in "
        "place; give keys and values the same strides, or name another backend",
        name,
    )

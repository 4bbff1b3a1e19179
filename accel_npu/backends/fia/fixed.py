"""FIA for a plan with a capacity: one call whose shapes and addresses never change."""

import math

import numpy as np
import torch

from accel import Capacity, KVCache
from accel.plugin import (
    AttentionImpl,
    AttentionInputs,
    AttentionMetadata,
    CacheWriter,
    Ints,
    Layout,
    Result,
    Segments,
    cdiv,
    ragged_arange,
    to_device,
)
from accel_npu.backends.base import MAX_TOKENS
from accel_npu.backends.fia.call import MAX_SEQUENCES, FiaCall, Lengths, as_fia_cache
from accel_npu.backends.fia.graph import GraphTasks
from accel_npu.backends.pages import PAGE_SIZE, packed_rows, page_table, paged_segments
from accel_npu.device.vendor import is_capturing, torch_npu


def fits_one_call(capacity: Capacity) -> bool:
    return _entries(capacity) <= MAX_SEQUENCES and capacity.tokens <= MAX_TOKENS


class FixedImpl(AttentionImpl):
    """Rows that see no key, padding among them, go to filler sequences and are then cleared.

    Packed keys are first copied into pages, since fillers need keys too.
    """

    def __init__(
        self, metadata: AttentionMetadata, mask: torch.Tensor | None, writer: CacheWriter
    ) -> None:
        self._mask, self._writer = mask, writer
        self._tasks = GraphTasks(metadata.device)
        self._buffers: dict[str, torch.Tensor] = {}
        self._workspaces: dict[tuple[str, bool], torch.Tensor] = {}
        super().__init__(metadata)

    def update(self, metadata: AttentionMetadata) -> None:
        super().update(metadata)
        capacity = metadata.capacity
        assert capacity is not None
        segments = paged_segments(metadata)
        query_lens, places = _with_fillers(segments, capacity)
        kv_lens = np.maximum(query_lens, 1)  # a causal call needs a key per query
        kv_lens[places] = segments.kv_lens
        width = cdiv(max(capacity.max_kv_len, capacity.tokens), PAGE_SIZE)
        table = np.zeros((len(query_lens), width), np.int32)
        table[places] = page_table(metadata, segments, width)
        is_filler = np.ones(capacity.tokens, bool)
        is_filler[ragged_arange(segments.first_rows, segments.query_lens)] = False

        self._refill("table", to_device(table, metadata.device))
        self._refill("is_filler", to_device(is_filler[:, None], metadata.device))
        if metadata.spec.layout is Layout.PAGED:
            self._refill("slots", metadata.slot_mapping.int())
        else:
            slots = (metadata.num_kv_tokens // PAGE_SIZE + capacity.sequences) * PAGE_SIZE
            rows = packed_rows(metadata.kv_lens)
            self._refill(
                "packed_rows", to_device(np.pad(rows, (0, slots - len(rows))), metadata.device)
            )
        self._lengths = Lengths(
            query_ends=query_lens.cumsum().tolist(),
            keys=kv_lens.tolist(),
            table=self._buffers["table"],
        )
        self._tasks.update()

    def store(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        cache.store(k, v, self._buffers["slots"], self._writer)

    def forward(self, inputs: AttentionInputs) -> Result:
        spec, is_filler = self.metadata.spec, self._buffers["is_filler"]
        k, v, sinks = inputs.k, inputs.v, inputs.sinks
        if spec.layout is Layout.PACKED:
            k, v = (x.index_select(0, self._buffers["packed_rows"]) for x in (k, v))
        call = FiaCall(spec, self._mask, sinks)
        tensors = inputs.q.contiguous(), as_fia_cache(k), as_fia_cache(v)
        out, lse = (
            self._capture(call, *tensors) if is_capturing() else call(*tensors, self._lengths)
        )
        if lse is not None and spec.return_lse:
            lse = torch.where(is_filler, -math.inf if sinks is None else sinks.float(), lse)
        return out.masked_fill(is_filler[..., None], 0), lse

    def _capture(self, call: FiaCall, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Result:
        kind = call.name, call.needs_lse
        if kind not in self._workspaces:  # layers run in turn, so they can share one
            allocate = getattr(torch_npu(), f"_{call.name}_get_max_workspace")
            self._workspaces[kind] = allocate(q, k, v, **call.options(self._lengths))
        lse_shape = (*q.shape[:2], 1) if call.needs_lse else (0,)
        outputs = [torch.empty_like(q), q.new_empty(lse_shape, dtype=torch.float32)]

        def issue() -> None:
            options = call.options(self._lengths) | {"workspace": self._workspaces[kind]}
            getattr(torch_npu(), call.name).out(q, k, v, **options, out=outputs)

        self._tasks.capture(issue)
        return call.finish(*outputs)

    def _refill(self, name: str, values: torch.Tensor) -> None:
        """In place, since a graph keeps reading the first address."""
        if name in self._buffers:
            self._buffers[name].copy_(values)
        else:
            self._buffers[name] = values


def _entries(capacity: Capacity) -> int:
    """Each sequence may need a filler before it, and the last one after it."""
    return min(capacity.tokens, 2 * capacity.sequences + 1)


def _with_fillers(segments: Segments, capacity: Capacity) -> tuple[Ints, Ints]:
    """Query lengths that cover every row, and which of them are the segments'."""
    ends = np.append(0, segments.first_rows + segments.query_lens)
    gaps = segments.first_rows - ends[:-1]
    places = np.arange(len(segments)) + np.cumsum(gaps > 0)
    query_lens = np.zeros(_entries(capacity), np.int64)
    query_lens[places] = segments.query_lens
    query_lens[places[gaps > 0] - 1] = gaps[gaps > 0]
    # Many short fillers cost less than one long one; in decode each has one key.
    spare = query_lens[places.max(initial=-1) + 1 :]
    spare[:] = (capacity.tokens - ends[-1] + np.arange(len(spare))[::-1]) // max(len(spare), 1)
    return query_lens, places

"""FIA for a plan with a capacity: in a graph, one call whose shapes and addresses never change."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch

from accel import KVCache, UnsupportedError
from accel.plugin import (
    AttentionImpl,
    AttentionInputs,
    AttentionMetadata,
    Ints,
    Layout,
    Machine,
    Result,
    Segments,
    cdiv,
    ragged_arange,
    to_device,
)
from accel_npu.backends import writes
from accel_npu.backends.base import MAX_TOKENS
from accel_npu.backends.fia.call import MAX_SEQUENCES, FiaCall, Lengths, as_fia_cache
from accel_npu.backends.fia.graph import GraphTasks
from accel_npu.backends.pages import (
    PAGE_SIZE,
    inside_cache,
    packed_rows,
    page_table,
    paged_segments,
)
from accel_npu.device.vendor import is_capturing, torch_npu


def fits_one_call(metadata: AttentionMetadata) -> bool:
    return _entries(metadata) <= MAX_SEQUENCES and metadata.num_tokens <= MAX_TOKENS


class FixedImpl(AttentionImpl):
    """In a graph, rows that see no key, padding among them, go to filler sequences and are then
    cleared. Packed keys are first copied into pages, since fillers need keys too."""

    needs_padded_rows = False

    def __init__(
        self,
        metadata: AttentionMetadata,
        mask: torch.Tensor | None,
        machine: Machine,
        build_eager: Callable[[AttentionMetadata], AttentionImpl],
    ) -> None:
        self._mask, self._build_eager = mask, build_eager
        self._writer = writes.plans_writer(machine, metadata.spec.dtype, is_latent=False)
        self._tasks = GraphTasks(metadata.device)
        self._buffers: dict[str, torch.Tensor] = {}
        self._workspaces: dict[tuple[str, bool], torch.Tensor] = {}
        self._fewest_pages: int | None = None  # of the caches that graphs hold
        super().__init__(metadata)

    def update(self, metadata: AttentionMetadata) -> None:
        segments, device = paged_segments(metadata), metadata.device
        self._lengths = _lengths(metadata, segments, self._fewest_pages)  # which may refuse
        super().update(metadata)
        self._segments = segments
        self._eager: AttentionImpl | None = None
        is_filler = np.ones(metadata.num_tokens, bool)
        is_filler[ragged_arange(segments.first_rows, segments.query_lens)] = False
        self._refill("is_filler", to_device(is_filler[:, None], device))
        table = _table(metadata, segments)
        if self._fewest_pages is not None:
            table = inside_cache(metadata, table, self._fewest_pages)
        self._refill("table", table)
        if metadata.spec.layout is Layout.PAGED:
            self._refill("slots", metadata.slot_mapping.int())
        else:
            rows = packed_rows(metadata.kv_lens)
            rows = np.pad(rows, (0, _packed_pages(metadata) * PAGE_SIZE - len(rows)))
            self._refill("packed_rows", to_device(rows, device))
        self._tasks.update()

    def store(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        cache.store(k, v, self._buffers["slots"], self._writer)

    def forward(self, inputs: AttentionInputs) -> Result:
        if not is_capturing():
            self._eager = self._eager or self._build_eager(self.metadata)
            return self._eager.forward(inputs)
        spec, rows, sinks = self.metadata.spec, len(inputs.q), inputs.sinks
        q, k, v = inputs.padded(self.metadata.num_tokens).q, inputs.k, inputs.v
        if spec.layout is Layout.PACKED:
            k, v = (x.index_select(0, self._buffers["packed_rows"]) for x in (k, v))
        call = FiaCall(spec, self._mask, sinks)
        out, lse = self._capture(call, q.contiguous(), as_fia_cache(k), as_fia_cache(v))
        is_filler = self._buffers["is_filler"][:rows]
        out = out[:rows].masked_fill(is_filler[..., None], 0)
        if lse is None or not spec.return_lse:
            return out, None
        return out, torch.where(
            is_filler, -math.inf if sinks is None else sinks.float(), lse[:rows]
        )

    def _capture(self, call: FiaCall, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Result:
        pages = min(len(k), self._fewest_pages or len(k))
        self._lengths = _lengths(self.metadata, self._segments, pages)
        self._fewest_pages = pages

        def options() -> dict[str, object]:
            return call.options(replace(self._lengths, table=self._buffers["table"]))

        kind = call.name, call.needs_lse
        if kind not in self._workspaces:  # layers run in turn, so they can share one
            allocate = getattr(torch_npu(), f"_{call.name}_get_max_workspace")
            self._workspaces[kind] = allocate(q, k, v, **options())
        lse_shape = (*q.shape[:2], 1) if call.needs_lse else (0,)
        outputs = [torch.empty_like(q), q.new_empty(lse_shape, dtype=torch.float32)]
        operator, workspace = getattr(torch_npu(), call.name).out, self._workspaces[kind]
        self._tasks.capture(
            lambda: operator(q, k, v, **options(), workspace=workspace, out=outputs)
        )
        return call.finish(*outputs)

    def _refill(self, name: str, values: torch.Tensor) -> None:
        """In place, since a graph keeps reading the first address."""
        if name in self._buffers:
            self._buffers[name].copy_(values)
        else:
            self._buffers[name] = values


def _entries(metadata: AttentionMetadata) -> int:
    """A call's sequences: each segment, a filler before each sequence, and one at the end."""
    assert metadata.capacity is not None
    sequences, tokens = metadata.capacity.sequences, metadata.num_tokens
    chunks = sequences + tokens // metadata.spec.chunk if metadata.spec.chunk else 0
    return min(tokens, 2 * sequences + 1 + chunks)


def _packed_pages(metadata: AttentionMetadata) -> int:
    """Enough for any step's keys, and for all that its segments and fillers can list."""
    assert metadata.capacity is not None
    rows = metadata.num_kv_tokens + metadata.num_tokens
    return rows // PAGE_SIZE + 2 * metadata.capacity.sequences + 1


def _places(segments: Segments) -> tuple[Ints, Ints]:
    """Each segment's place among the call's sequences, and how many filler rows precede it."""
    gaps = segments.first_rows - np.append(0, segments.first_rows + segments.query_lens)[:-1]
    return np.arange(len(segments)) + np.cumsum(gaps > 0), gaps


def _lengths(metadata: AttentionMetadata, segments: Segments, pages: int | None) -> Lengths:
    """Of sequences that cover every row, and that list at most `pages`."""
    places, gaps = _places(segments)
    query_lens = np.zeros(_entries(metadata), np.int64)
    query_lens[places] = segments.query_lens
    query_lens[places[gaps > 0] - 1] = gaps[gaps > 0]
    spare, padding = (
        query_lens[places.max(initial=-1) + 1 :],
        metadata.num_tokens - query_lens.sum(),
    )
    # Many short fillers are quicker than one long one, but each lists a page.
    for fillers in (len(spare), 1):
        spare[:] = 0
        spare[:fillers] = (padding + np.arange(fillers)[::-1]) // max(fillers, 1)
        kv_lens = query_lens.copy()  # a causal call needs a key for each query
        kv_lens[places] = segments.kv_lens
        listed = int(cdiv(kv_lens, PAGE_SIZE).sum())
        if pages is None or listed <= pages:
            return Lengths(query_ends=query_lens.cumsum().tolist(), keys=kv_lens.tolist())
    raise UnsupportedError(
        f"ASCEND_FIA cannot run this step in a graph: with its padding it lists {listed} pages of "
        f"{PAGE_SIZE} keys, a shared one each time, and the operator allows only as many as the "
        f"cache has, {pages}. Run the step on a plan that no graph holds, or enlarge the cache"
    )


def _table(metadata: AttentionMetadata, segments: Segments) -> torch.Tensor:
    """Fillers borrow the first segment's pages, so no block is reserved for them."""
    assert metadata.capacity is not None
    shape = (
        _entries(metadata),
        cdiv(max(metadata.capacity.max_kv_len, metadata.num_tokens), PAGE_SIZE),
    )
    if not len(segments):
        return torch.zeros(shape, dtype=torch.int32, device=metadata.device)
    owners = np.zeros(shape[0], np.int64)
    owners[_places(segments)[0]] = np.arange(len(segments))
    return page_table(metadata, segments[owners], shape[1])

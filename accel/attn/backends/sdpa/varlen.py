"""Packed and paged batches, as a few dense calls."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

import numpy as np
import torch

from accel.attn.backends.sdpa.placed import Placement
from accel.attn.cache import KVCache, slot_rows
from accel.attn.impl import AttentionImpl
from accel.attn.inputs import AttentionInputs
from accel.attn.metadata import AttentionMetadata
from accel.attn.results import empty_result
from accel.utils.index import Ints
from accel.utils.tensors import Result, Rows, row_index, to_device

Attend = Callable[..., Result]  # SdpaBackend.attend_dense
MAX_PADDING = 1.25  # the longest sequence of a group over its shortest
FREE_PADDING = 32  # keys: less than another call would cost


class PackedImpl(AttentionImpl):
    """Neighbours of equal lengths are already a dense batch."""

    def __init__(self, metadata: AttentionMetadata, attend: Attend) -> None:
        self._attend = attend
        super().__init__(metadata)

    def forward(self, inputs: AttentionInputs) -> Result:
        metadata = self.metadata
        results = Results(metadata, inputs)
        first_query = first_key = 0
        lengths = zip(metadata.query_lens.tolist(), metadata.kv_lens.tolist(), strict=True)
        for (queries, keys), run in groupby(lengths):
            count = len(list(run))
            rows = slice(first_query, first_query + count * queries)
            key_rows = slice(first_key, first_key + count * keys)
            if queries and keys:
                k, v = (x[key_rows].unflatten(0, (count, -1)) for x in (inputs.k, inputs.v))
                dense = _as_dense(inputs, rows, queries, k, v)
                if _is_placed(metadata):
                    own = np.arange(rows.start, rows.stop).reshape(count, -1)
                    placement = Placement.of_rows(metadata, own, np.zeros(count, np.int64))
                    results.put(rows, self._attend(dense, None, placement))
                else:
                    results.put(rows, self._attend(dense, None))
            first_query, first_key = rows.stop, key_rows.stop
        return results.out, results.lse


@dataclass(frozen=True)
class Group:
    """Sequences with equally many queries, their keys padded to one length."""

    rows: Rows  # of `q`
    queries: int  # in each sequence
    slots: torch.Tensor  # [sequences, keys] of the cache
    kv_lens: torch.Tensor | None = None
    unread: torch.Tensor | None = None  # [sequences, keys]: slots that may hold anything
    placement: Placement | None = None

    def queries_of(self, q: torch.Tensor) -> torch.Tensor:
        return q[self.rows].unflatten(0, (-1, self.queries))


class PagedImpl(AttentionImpl):
    """Gathers the keys of a few sequences of like length at a time."""

    def __init__(self, metadata: AttentionMetadata, attend: Attend, gather_bytes: int) -> None:
        self._attend = attend
        gathered = metadata.cache_format
        if gathered.is_quantized:
            gathered = gathered._replace(dtype=metadata.spec.dtype)
        self.keys_at_once = gather_bytes // gathered.token_bytes
        super().__init__(metadata)

    def update(self, metadata: AttentionMetadata) -> None:
        super().update(metadata)
        vars(self).pop("_top_k", None)
        # Groups list every key, which a call with `key_indices` must not pay for.
        self._groups = None if metadata.spec.has_key_indices else self._make_groups()

    def _make_groups(self) -> list[Group]:
        metadata = self.metadata
        first_keys = metadata.first_keys
        members = _group_members(
            metadata.query_lens, metadata.kv_lens - first_keys, self.keys_at_once
        )
        return [self._group(np.array(group), first_keys[group]) for group in members]

    def _group(self, members: Ints, first_keys: Ints) -> Group:
        metadata, device = self.metadata, self.metadata.device
        counts = metadata.query_lens[members]
        rows, queries = row_index(metadata.cu_seqlens_q[members], counts, device), int(counts[0])
        spans = metadata.kv_lens[members] - first_keys
        # Padding repeats a sequence's last key, which is finite if any of them is.
        keys = first_keys[:, None] + np.minimum(np.arange(spans.max()), spans[:, None] - 1)
        columns = keys // metadata.block_size
        blocks = metadata.block_ids(members[:, None], columns)
        slots = to_device(keys - columns * metadata.block_size, device).add(
            blocks, alpha=metadata.block_size
        )
        placement = None
        if _is_placed(metadata):
            own = metadata.cu_seqlens_q[members, None] + np.arange(queries)
            placement = Placement.of_rows(metadata, own, first_keys)
        if metadata.device_kv_lens is None:
            kv_lens = to_device(spans, device) if spans.min() < spans.max() else None
            return Group(rows, queries, slots, kv_lens, None, placement)
        kv_lens = metadata.device_kv_lens[to_device(members, device)]
        index, ends = torch.arange(keys.shape[1], device=device), kv_lens[:, None]
        first = (
            placement.first_keys[:, :1]
            if placement
            else metadata.visibility.first_key(ends - queries)
        )
        return Group(rows, queries, slots, kv_lens, (index < first) | (index >= ends), placement)

    def forward(self, inputs: AttentionInputs) -> Result:
        results = Results(self.metadata, inputs)
        if inputs.key_indices is not None:
            self._attend_top_k(results, inputs)
        else:
            if self._groups is None:
                self._groups = self._make_groups()
            self.attend_groups(self._groups, results, inputs)
        return results.out, results.lse

    @cached_property
    def _top_k(self) -> tuple[Placement, torch.Tensor]:
        """All queries as one sequence, and where the block table of each starts."""
        metadata = self.metadata
        rows = np.arange(metadata.total_queries)[None]
        starts = to_device(metadata.tables.starts[metadata.query_sequences], metadata.device)
        return Placement.of_rows(metadata, rows, np.zeros(1, np.int64)), starts[None, :, None]

    def _attend_top_k(self, results: "Results", inputs: AttentionInputs) -> None:
        metadata, cache, size = self.metadata, inputs.cache, self.metadata.block_size
        if not (metadata.total_queries and metadata.max_kv_len):
            return
        assert cache is not None
        (placement, starts), ids = self._top_k, metadata.device_block_ids

        def gather(rows: slice, keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
            blocks = ids[(starts[:, rows] + keys // size).clamp(max=len(ids) - 1)].long()
            return cache.gather(blocks * size + keys % size, metadata.spec.dtype)

        rows = slice(metadata.total_queries)
        dense = _as_dense(inputs, rows, metadata.total_queries, inputs.k, inputs.v)
        results.put(rows, self._attend(dense, None, replace(placement, gather=gather)))

    def attend_groups(
        self, groups: list[Group], results: "Results", inputs: AttentionInputs
    ) -> None:
        if not groups:
            return
        spec, gathers = self.metadata.spec, None
        if not (spec.kv_dtype or spec.latent):
            most_keys = max(group.slots.numel() for group in groups)
            gathers = [self.gatherer(store, most_keys) for store in (inputs.k, inputs.v)]
        for group in groups:
            k, v = (each(group) for each in gathers) if gathers else self._read(inputs.cache, group)
            dense = _as_dense(inputs, group.rows, group.queries, k, v)
            if group.placement is None:
                results.put(group.rows, self._attend(dense, group.kv_lens))
            else:
                results.put(group.rows, self._attend(dense, None, group.placement))

    def _read(self, cache: KVCache | None, group: Group) -> tuple[torch.Tensor, torch.Tensor]:
        """The group's keys and values, from a cache of any format."""
        assert cache is not None
        spec = self.metadata.spec
        k, v = cache.gather(group.slots, spec.dtype)
        for rows in (k, v):
            if rows is not None and group.unread is not None:
                rows.masked_fill_(group.unread[..., None, None], 0)
        return k, k[..., : spec.value_head_size] if v is None else v

    def gatherer(self, store: torch.Tensor, most_keys: int) -> Callable[[Group], torch.Tensor]:
        """Every group is gathered into one buffer, which so stays in the processor's cache."""
        blocks, block_size, *row = store.shape
        buffer, flat = store.new_empty(most_keys, *row), slot_rows(store)

        def gather(group: Group) -> torch.Tensor:
            slots = group.slots.view(-1)
            if self.metadata.has_device_values:  # taken unchecked, so kept inside the cache here
                slots = slots.clamp(0, blocks * block_size - 1)
            if flat is not None:
                rows = torch.index_select(flat, 0, slots, out=buffer[: slots.numel()])
            else:
                rows = store[slots // block_size, slots % block_size]
            rows = rows.view(*group.slots.shape, *row)
            if group.unread is not None:
                rows.masked_fill_(group.unread[..., None, None], 0)
            return rows

        return gather


def _is_placed(metadata: AttentionMetadata) -> bool:
    spec = metadata.spec
    return bool(spec.chunk or spec.has_mask or spec.has_alibi or metadata.spans)


def _as_dense(
    inputs: AttentionInputs, rows: Rows, queries: int, k: torch.Tensor, v: torch.Tensor
) -> AttentionInputs:
    dense = inputs.map_rows(lambda tensor: _split_rows(tensor[rows], queries))
    dense.k, dense.v, dense.cache = k, v, None
    return dense


def _split_rows(tensor: torch.Tensor, queries: int) -> torch.Tensor:
    return tensor.unflatten(0, (len(tensor) // queries, queries))


def _group_members(query_lens: Ints, spans: Ints, keys_at_once: int) -> Iterator[list[int]]:
    queries, keys = query_lens.tolist(), spans.tolist()
    group: list[int] = []
    for i in np.lexsort((spans, query_lens)).tolist():
        if not (queries[i] and keys[i]):
            continue
        if group and (
            queries[i] != queries[group[0]]
            or keys[i] > keys[group[0]] * MAX_PADDING + FREE_PADDING
            or keys[i] * (len(group) + 1) > keys_at_once
        ):
            yield group
            group = []
        group.append(i)
    if group:
        yield group


class Results:
    """Rows that are never put, padding among them, keep the result of seeing no key."""

    def __init__(self, metadata: AttentionMetadata, inputs: AttentionInputs) -> None:
        q, self.lse = inputs.q, None
        if metadata.spec.return_lse:
            self.out, self.lse = empty_result(metadata.spec, q, inputs.sinks)
        else:
            self.out = q.new_zeros(*q.shape[:-1], metadata.spec.value_head_size)

    def put(self, rows: Rows, result: Result) -> None:
        out, lse = result
        self.out[rows] = out.flatten(0, 1)
        if self.lse is not None and lse is not None:
            self.lse[rows] = lse.flatten(0, 1).float()

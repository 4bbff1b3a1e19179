"""Packed and paged batches, as a few dense calls."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
import torch

from accel.attn.cache import slot_rows
from accel.attn.impl import AttentionImpl
from accel.attn.inputs import AttentionInputs
from accel.attn.metadata import AttentionMetadata
from accel.attn.results import empty_result
from accel.utils.index import Ints
from accel.utils.tensors import Result, Rows, row_index, to_device

Attend = Callable[[AttentionInputs, torch.Tensor | None], Result]  # SdpaBackend.attend_dense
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
                parts = inputs.q[rows], inputs.k[key_rows], inputs.v[key_rows]
                q, k, v = (part.unflatten(0, (count, -1)) for part in parts)
                results.put(rows, self._attend(replace(inputs, q=q, k=k, v=v, out=None), None))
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

    def queries_of(self, q: torch.Tensor) -> torch.Tensor:
        return q[self.rows].unflatten(0, (-1, self.queries))


class PagedImpl(AttentionImpl):
    """Gathers the keys of a few sequences of like length at a time."""

    def __init__(self, metadata: AttentionMetadata, attend: Attend, gather_bytes: int) -> None:
        self._attend = attend
        self.keys_at_once = gather_bytes // metadata.cache_format.token_bytes
        super().__init__(metadata)

    def update(self, metadata: AttentionMetadata) -> None:
        super().update(metadata)
        first_keys = metadata.first_keys
        members = _group_members(
            metadata.query_lens, metadata.kv_lens - first_keys, self.keys_at_once
        )
        self._groups = [self._group(np.array(group), first_keys[group]) for group in members]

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
        if metadata.device_kv_lens is None:
            kv_lens = to_device(spans, device) if spans.min() < spans.max() else None
            return Group(rows, queries, slots, kv_lens)
        kv_lens = metadata.device_kv_lens[to_device(members, device)]
        index, ends = torch.arange(keys.shape[1], device=device), kv_lens[:, None]
        unread = (index < metadata.visibility.first_key(ends - queries)) | (index >= ends)
        return Group(rows, queries, slots, kv_lens, unread)

    def forward(self, inputs: AttentionInputs) -> Result:
        results = Results(self.metadata, inputs)
        self.attend_groups(self._groups, results, inputs)
        return results.out, results.lse

    def attend_groups(
        self, groups: list[Group], results: "Results", inputs: AttentionInputs
    ) -> None:
        if not groups:
            return
        most_keys = max(group.slots.numel() for group in groups)
        gather_keys, gather_values = (self.gatherer(x, most_keys) for x in (inputs.k, inputs.v))
        for group in groups:
            q, k, v = group.queries_of(inputs.q), gather_keys(group), gather_values(group)
            dense = replace(inputs, q=q, k=k, v=v, out=None, cache=None)
            results.put(group.rows, self._attend(dense, group.kv_lens))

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

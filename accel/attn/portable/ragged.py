"""Packed and paged batches, as a few dense calls."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch

from accel.attn.cache import slot_rows
from accel.attn.kernel import Launch
from accel.attn.results import without_keys
from accel.attn.step import Step
from accel.attn.tables import Ints, ranges
from accel.attn.tensors import Result, upload

Attend = Callable[..., Result]  # PortableBackend._attend
MAX_PADDING = 1.25  # the longest sequence of a group over its shortest
FREE_PADDING = 32  # keys: less than another call would cost


class PackedLaunch(Launch):
    """Neighbours of equal lengths are already a dense batch."""

    def __init__(self, step: Step, attend: Attend) -> None:
        self._attend = attend
        super().__init__(step)

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> Result:
        step = self.step
        results = Results(step, q, sinks)
        first_query = first_key = 0
        lengths = zip(step.query_lens.tolist(), step.kv_lens.tolist(), strict=True)
        for (queries, keys), run in groupby(lengths):
            count = len(list(run))
            rows = slice(first_query, first_query + count * queries)
            key_rows = slice(first_key, first_key + count * keys)
            if queries and keys:
                parts = (x.unflatten(0, (count, -1)) for x in (q[rows], k[key_rows], v[key_rows]))
                results.put(rows, self._attend(*parts, None, sinks))
            first_query, first_key = rows.stop, key_rows.stop
        return results.out, results.lse


@dataclass(frozen=True)
class Group:
    """Sequences with equally many queries, their keys padded to one length."""

    rows: torch.Tensor  # [sequences, queries] of `q`
    slots: torch.Tensor  # [sequences, keys] of the cache
    kv_lens: torch.Tensor | None
    unread: torch.Tensor | None  # [sequences, keys]: slots that may hold anything
    span: slice | None = None  # the rows, if they follow one another, which spares indexing

    @property
    def places(self) -> slice | torch.Tensor:
        return self.span or self.rows.view(-1)

    def queries_of(self, q: torch.Tensor) -> torch.Tensor:
        return q[self.span].unflatten(0, self.rows.shape) if self.span else q[self.rows]


class PagedLaunch(Launch):
    """Gathers the keys of a few sequences of like length at a time."""

    def __init__(self, step: Step, attend: Attend, gather_bytes: int) -> None:
        spec = step.spec
        key_bytes = (
            spec.num_kv_heads * (spec.head_size + spec.value_head_size) * spec.dtype.itemsize
        )
        self._attend, self._keys_at_once = attend, gather_bytes // key_bytes
        super().__init__(step)

    def update(self, step: Step) -> None:
        super().update(step)
        first_keys = step.first_keys
        members = _group_members(step.query_lens, step.kv_lens - first_keys, self._keys_at_once)
        self._groups = [self._group(np.array(group), first_keys[group]) for group in members]

    def _group(self, members: Ints, first_keys: Ints) -> Group:
        step, device = self.step, self.step.device
        queries = step.query_lens[members]
        listed = ranges(step.query_starts[members], queries)
        rows, first = upload(listed.reshape(len(members), -1), device), int(listed[0])
        span = slice(first, first + len(listed)) if (np.diff(listed) == 1).all() else None
        spans = step.kv_lens[members] - first_keys
        # Padding repeats a sequence's last key, which is finite if any of them is.
        keys = first_keys[:, None] + np.minimum(np.arange(spans.max()), spans[:, None] - 1)
        columns = keys // step.block_size
        entries = upload((step.tables.starts[members, None] + columns).ravel(), device)
        blocks = step.device_block_ids.index_select(0, entries).view(keys.shape)
        slots = upload(keys - columns * step.block_size, device).add(blocks, alpha=step.block_size)
        if step.device_kv_lens is None:
            kv_lens = upload(spans, device) if spans.min() < spans.max() else None
            return Group(rows, slots, kv_lens, None, span)
        kv_lens = step.device_kv_lens[upload(members, device)]
        back = kv_lens[:, None] - torch.arange(keys.shape[1], device=device)
        reach = int(queries[0]) + min(step.spec.window or keys.shape[1], keys.shape[1])
        return Group(rows, slots, kv_lens, (back <= 0) | (back >= reach), span)

    def attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None,
    ) -> Result:
        results = Results(self.step, q, sinks)
        self._attend_groups(self._groups, results, q, k, v, sinks)
        return results.out, results.lse

    def _attend_groups(
        self,
        groups: list[Group],
        results: "Results",
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        sinks: torch.Tensor | None,
    ) -> None:
        if not groups:
            return
        most_keys = max(group.slots.numel() for group in groups)
        gather_keys, gather_values = (self._gatherer(store, most_keys) for store in (k, v))
        for group in groups:
            keys, values = gather_keys(group), gather_values(group)
            result = self._attend(
                group.queries_of(q), keys, values, None, sinks, None, group.kv_lens
            )
            results.put(group.places, result)

    def _gatherer(self, store: torch.Tensor, most_keys: int) -> Callable[[Group], torch.Tensor]:
        """Every group is gathered into one buffer, which so stays in the processor's cache."""
        blocks, block_size, *row = store.shape
        buffer, flat = store.new_empty(most_keys, *row), slot_rows(store)

        def gather(group: Group) -> torch.Tensor:
            slots = group.slots.view(-1)
            if self.step.has_device_values:  # taken unchecked, so kept inside the cache here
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

    def __init__(self, step: Step, q: torch.Tensor, sinks: torch.Tensor | None) -> None:
        self.lse = None
        if step.spec.return_lse:
            self.out, self.lse = without_keys(step.spec, q, sinks)
        else:
            self.out = q.new_zeros(*q.shape[:-1], step.spec.value_head_size)

    def put(self, rows: slice | torch.Tensor, result: Result) -> None:
        out, lse = result
        self.out[rows] = out.flatten(0, 1)
        if self.lse is not None and lse is not None:
            self.lse[rows] = lse.flatten(0, 1).float()

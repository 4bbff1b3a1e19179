"""FIA for a step of any size: one call, unless the step is past the operator's limits."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

from accel import KVCache
from accel.plugin import (
    AttentionInputs,
    AttentionMetadata,
    DenseKernel,
    Machine,
    Result,
    Rows,
    Segments,
    VarlenImpl,
)
from accel_npu.backends import writes
from accel_npu.backends.base import MAX_TOKENS
from accel_npu.backends.fia.call import MAX_SEQUENCES, FiaCall, Lengths, as_fia_cache
from accel_npu.backends.pages import inside_cache, page_table, paged_segments

PagedCall = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Lengths], Result]


class PackedImpl(VarlenImpl):
    def __init__(self, metadata: AttentionMetadata, mask: torch.Tensor | None) -> None:
        self._mask = mask
        super().__init__(metadata)

    def kernels(self) -> Iterator[tuple[Segments, DenseKernel]]:
        segments = Segments.of(self.metadata).by_chunk(self.metadata)
        for group in segments.groups(MAX_SEQUENCES, MAX_TOKENS, counts_keys=True):
            lengths = Lengths(
                query_ends=group.query_lens.cumsum().tolist(), keys=group.kv_lens.cumsum().tolist()
            )
            yield group, partial(self._attend, lengths, group.key_rows(self.metadata))

    def _attend(self, lengths: Lengths, key_rows: Rows, inputs: AttentionInputs) -> Result:
        q, k, v = (x.contiguous() for x in (inputs.q, inputs.k[key_rows], inputs.v[key_rows]))
        return FiaCall(self.metadata.spec, self._mask, inputs.sinks)(q, k, v, lengths)


class PagedImpl(VarlenImpl):
    """Reads the cache in place."""

    needs_padded_rows = False

    def __init__(
        self, metadata: AttentionMetadata, mask: torch.Tensor | None, machine: Machine
    ) -> None:
        self._mask, self._machine, form = mask, machine, metadata.cache_format
        self._writer = writes.plans_writer(machine, form.dtype, form.is_latent)
        super().__init__(metadata)

    def update(self, metadata: AttentionMetadata) -> None:
        super().update(metadata)
        self._slots = metadata.slot_mapping.int()

    def store(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        cache.store(k, v, self._slots, self._writer, writes.FEATURES)

    def kernels(self) -> Iterator[tuple[Segments, DenseKernel]]:
        segments = paged_segments(self.metadata)
        for group in segments.groups(MAX_SEQUENCES, MAX_TOKENS, counts_keys=False):
            lengths = Lengths.paged(group, page_table(self.metadata, group))
            yield group, partial(self._attend, lengths)

    def _attend(self, lengths: Lengths, inputs: AttentionInputs) -> Result:
        call = FiaCall(self.metadata.spec, self._mask, inputs.sinks)
        return self._in_place(call, inputs.q, inputs, lengths)

    def _in_place(
        self, call: PagedCall, q: torch.Tensor, inputs: AttentionInputs, lengths: Lengths
    ) -> Result:
        """Sequences that share a prefix can list more pages than FIA allows one call."""
        q, k, v = q.contiguous(), as_fia_cache(inputs.k), as_fia_cache(inputs.v)
        assert lengths.table is not None
        lengths = replace(lengths, table=inside_cache(self.metadata, lengths.table, len(k)))
        if lengths.listed_pages <= len(k):
            return call(q, k, v, lengths)
        parts = [
            call(q[rows], k, v, part)
            if part.listed_pages <= len(k)
            else _copied(call, q[rows], k, v, part)
            for rows, part in lengths.split(len(k))
        ]
        lses = [lse for _, lse in parts if lse is not None]
        return torch.cat([out for out, _ in parts]), torch.cat(lses) if lses else None


def _copied(
    call: PagedCall, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, lengths: Lengths
) -> Result:
    """For one sequence that lists more pages than the cache has, by repeating some."""
    assert lengths.table is not None
    ids = lengths.table[0, : lengths.listed_pages]
    table = torch.arange(len(ids), dtype=torch.int32, device=ids.device)[None]
    return call(q, k.index_select(0, ids), v.index_select(0, ids), replace(lengths, table=table))

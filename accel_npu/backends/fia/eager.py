"""FIA for a step of any size: one call, unless the step is past the operator's limits."""

from collections.abc import Iterator
from functools import partial

import torch

import accel
from accel.plugin import (
    AttentionInputs,
    AttentionMetadata,
    CacheWriter,
    DenseKernel,
    Layout,
    Result,
    Rows,
    Segments,
    VarlenImpl,
    to_device,
)
from accel_npu.backends.base import MAX_TOKENS
from accel_npu.backends.fia.call import MAX_SEQUENCES, FiaCall, Lengths, as_fia_cache
from accel_npu.backends.pages import page_table, paged_segments


class EagerImpl(VarlenImpl):
    def __init__(
        self, metadata: AttentionMetadata, mask: torch.Tensor | None, writer: CacheWriter
    ) -> None:
        self._mask, self._writer = mask, writer
        super().__init__(metadata)

    def store(self, k: torch.Tensor, v: torch.Tensor, cache: accel.KVCache) -> None:
        cache.store(k, v, self._slots, self._writer)

    def kernels(self) -> Iterator[tuple[Segments, DenseKernel]]:
        metadata = self.metadata
        if metadata.spec.layout is Layout.PACKED:
            for group in Segments.of(metadata).groups(MAX_SEQUENCES, MAX_TOKENS, counts_keys=True):
                lengths = Lengths(
                    query_ends=group.query_lens.cumsum().tolist(),
                    keys=group.kv_lens.cumsum().tolist(),
                )
                yield group, partial(self._packed, lengths, group.key_rows(metadata))
            return
        self._slots = metadata.slot_mapping.int()
        for group in paged_segments(metadata).groups(MAX_SEQUENCES, MAX_TOKENS, counts_keys=False):
            lengths = Lengths(
                query_ends=group.query_lens.cumsum().tolist(),
                keys=group.kv_lens.tolist(),
                table=to_device(page_table(metadata, group), metadata.device),
            )
            yield group, partial(self._paged, lengths)

    def _packed(self, lengths: Lengths, key_rows: Rows, inputs: AttentionInputs) -> Result:
        q, k, v = (x.contiguous() for x in (inputs.q, inputs.k[key_rows], inputs.v[key_rows]))
        return FiaCall(self.metadata.spec, self._mask, inputs.sinks)(q, k, v, lengths)

    def _paged(self, lengths: Lengths, inputs: AttentionInputs) -> Result:
        call = FiaCall(self.metadata.spec, self._mask, inputs.sinks)
        return call(inputs.q.contiguous(), as_fia_cache(inputs.k), as_fia_cache(inputs.v), lengths)

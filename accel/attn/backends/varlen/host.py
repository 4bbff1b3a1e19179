"""A step of `VarlenBackend` whose lengths and block tables the host knows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Protocol

import numpy as np
import torch

from accel.attn.backends.varlen.impl import Kernel, VarlenImpl
from accel.attn.backends.varlen.segments import Segments
from accel.attn.cache import KVCache
from accel.attn.inputs import AttentionInputs
from accel.attn.metadata import AttentionMetadata
from accel.attn.spec import Layout
from accel.utils.index import Ints, indptr, ragged_arange
from accel.utils.tensors import Result, Rows, to_device


class Backend(Protocol):
    """What a step needs of `VarlenBackend`."""

    reads_tails: bool

    @property
    def page_size(self) -> int: ...

    def varlen_kernel(self, segments: Segments, page_ids: Ints | None) -> Kernel: ...

    def reads_in_place(self, cache: KVCache) -> bool: ...

    def call(self, kernel: Kernel, inputs: AttentionInputs) -> Result: ...

    def refuse_planning_in_capture(self) -> None: ...


class HostImpl(VarlenImpl):
    """Kernels disagree on empty sequences and on fully masked rows, so they meet neither."""

    def __init__(self, backend: Backend, metadata: AttentionMetadata) -> None:
        self._backend = backend
        super().__init__(metadata)

    def update(self, metadata: AttentionMetadata) -> None:
        super().update(metadata)
        self._tails = None
        if metadata.spec.layout is Layout.PAGED and metadata.total_new_keys:
            self._slot_mapping = metadata.slot_mapping  # now, as `store` may be inside a capture
            if self._backend.reads_tails:
                self._tails = _tails(metadata)

    def kernels(self) -> Iterator[tuple[Segments, Kernel]]:
        backend, metadata = self._backend, self.metadata
        if not len(segments := Segments.of(metadata)):
            return
        backend.refuse_planning_in_capture()
        if metadata.spec.layout is Layout.PAGED:
            yield segments, _paged(backend, metadata, segments)
        else:
            kernel = backend.varlen_kernel(segments, None)
            yield segments, partial(_packed, backend, kernel, segments.key_rows(metadata))

    def store(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        writer = self._clear_and_store if self._tails else None
        cache.store(k, v, self._slot_mapping, writer, cache.format.features)

    @torch.inference_mode()
    def _clear_and_store(
        self, cache: KVCache, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor
    ) -> None:
        for store in (cache.key.view(torch.int8), cache.value.view(torch.int8)):
            store[self._tails] = store.new_zeros(())
        cache.store(k, v, slots)


def _packed(backend: Backend, kernel: Kernel, key_rows: Rows, inputs: AttentionInputs) -> Result:
    if not (isinstance(key_rows, slice) and key_rows == slice(0, len(inputs.k))):
        inputs = replace(inputs, k=inputs.k[key_rows], v=inputs.v[key_rows])
    return backend.call(kernel, inputs)


def _paged(backend: Backend, metadata: AttentionMetadata, segments: Segments) -> Kernel:
    segments = segments.in_window(metadata, backend.page_size)
    page_ids = segments.page_ids(metadata, backend.page_size)
    in_place = backend.varlen_kernel(segments, page_ids)

    @cache
    def gathered() -> tuple[torch.Tensor, Kernel]:
        """The blocks in use, and the kernel for a copy of just those."""
        backend.refuse_planning_in_capture()
        parts = metadata.block_size // backend.page_size
        blocks, places = np.unique(page_ids // parts, return_inverse=True)
        kernel = backend.varlen_kernel(segments, places * parts + page_ids % parts)
        return to_device(blocks, metadata.device), kernel

    def attend(inputs: AttentionInputs) -> Result:
        assert inputs.cache is not None
        if backend.reads_in_place(inputs.cache):
            return backend.call(in_place, inputs)
        blocks, kernel = gathered()
        k, v = inputs.k[blocks].contiguous(), inputs.v[blocks].contiguous()
        return backend.call(kernel, replace(inputs, k=k, v=v))

    return attend


def _tails(metadata: AttentionMetadata) -> tuple[torch.Tensor, ...]:
    """The blocks and offsets of the slots after each sequence's last new key, in its block."""
    new, size = metadata.new_kv_lens, metadata.block_size
    lasts = metadata.slot_mapping_cpu[indptr(new)[1:][new > 0] - 1]
    firsts = lasts[lasts >= 0] + 1
    slots = ragged_arange(firsts, -firsts % size)
    return to_device(np.array(np.divmod(slots, size)), metadata.device).unbind()

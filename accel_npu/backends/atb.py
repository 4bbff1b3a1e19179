"""`ASCEND_ATB`: the four attention operators of the NNAL package, one for each kind of step."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from accel import AttentionSpec, AttentionType, KVCache
from accel.plugin import (
    HALF_DTYPES,
    AttentionImpl,
    AttentionInputs,
    AttentionMetadata,
    Capabilities,
    DenseKernel,
    Ints,
    Layout,
    Result,
    Rows,
    Segments,
    VarlenImpl,
    to_device,
)
from accel_npu import masks
from accel_npu.backends.base import MAX_HEADS, MAX_TOKENS, AscendBackend
from accel_npu.backends.pages import PAGE_SIZE, as_pages, packed_rows, page_table, paged_segments
from accel_npu.backends.writes import atb_reshape_and_cache
from accel_npu.device.machine import ATB, ATB_CHIPS
from accel_npu.device.vendor import torch_npu
from accel_npu.masks import Operator

MAX_SEQUENCES = 1024  # in one call: the lowest limit that the vendor states for any operator
MAX_FRESH_TOKENS = 2048  # in a sequence for `_npu_flash_attention`, whose mask is their square
MAX_MASK_ELEMENTS = 2**26


class AtbBackend(AscendBackend):
    name = "ASCEND_ATB"
    capabilities = Capabilities(
        packages=(ATB,),
        chips=ATB_CHIPS,
        layouts=(Layout.PACKED, Layout.PAGED),
        attn_types=(AttentionType.DECODER, AttentionType.ENCODER_DECODER),
        dtypes=HALF_DTYPES,
        head_sizes=(64, 128),
        block_size_multiple=PAGE_SIZE,
        max_heads=MAX_HEADS,
        max_tokens=MAX_TOKENS,
    )

    def build_varlen(self, metadata: AttentionMetadata) -> AttentionImpl:
        return self.uncapturable(AtbImpl(metadata))


class AtbImpl(AttentionImpl):
    """A fresh prefill reads the rows that it is given; any other step reads pages."""

    def update(self, metadata: AttentionMetadata) -> None:
        super().update(metadata)
        self._slots = metadata.slot_mapping.int()
        self._new_rows: dict[str, Any] = {}
        is_fresh = (
            metadata.spec.is_causal
            and metadata.max_kv_len <= MAX_FRESH_TOKENS
            and np.array_equal(metadata.query_lens, metadata.kv_lens)
            and np.array_equal(metadata.new_kv_lens, metadata.kv_lens)
        )
        self._fresh = _FreshImpl(metadata) if is_fresh else None
        is_packed = metadata.spec.layout is Layout.PACKED
        self._paged = None if is_fresh and is_packed else _PagedImpl(metadata)

    def store(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        cache.store(k, v, self._slots, self._write)

    def _write(self, cache: KVCache, k: torch.Tensor, v: torch.Tensor, slots: torch.Tensor) -> None:
        atb_reshape_and_cache(cache, k, v, slots)
        if self._fresh:
            self._new_rows = {"k": k, "v": v}

    def forward(self, inputs: AttentionInputs) -> Result:
        new_rows, self._new_rows = self._new_rows, {}
        if self._paged and not new_rows:
            return self._paged.forward(inputs)
        assert self._fresh
        return self._fresh.forward(replace(inputs, **new_rows))


class _FreshImpl(VarlenImpl):
    def kernels(self) -> Iterator[tuple[Segments, DenseKernel]]:
        metadata = self.metadata
        for group in Segments.of(metadata).groups(MAX_SEQUENCES, MAX_TOKENS, counts_keys=True):
            longest = int(group.kv_lens.max())
            positions = torch.arange(longest, device=metadata.device)
            mask = masks.causal(Operator.ATB_FLASH, metadata.spec.dtype, positions, longest)
            options = {"mask": mask, "seq_len": _on_host(group.query_lens)}
            yield group, partial(self._attend, options, group.key_rows(metadata))

    def _attend(self, options: dict[str, Any], key_rows: Rows, inputs: AttentionInputs) -> Result:
        keys = {"key": inputs.k[key_rows].contiguous(), "value": inputs.v[key_rows].contiguous()}
        return _call("_npu_flash_attention", self.metadata.spec, inputs.q, **keys, **options)


class _PagedImpl(VarlenImpl):
    def update(self, metadata: AttentionMetadata) -> None:
        super().update(metadata)
        if metadata.spec.layout is Layout.PACKED:
            self._packed_rows = to_device(packed_rows(metadata.kv_lens), metadata.device)

    def forward(self, inputs: AttentionInputs) -> Result:
        k, v = inputs.k, inputs.v
        if self.metadata.spec.layout is Layout.PACKED:
            k, v = (x.index_select(0, self._packed_rows) for x in (k, v))
        return super().forward(replace(inputs, k=as_pages(k), v=as_pages(v)))

    def kernels(self) -> Iterator[tuple[Segments, DenseKernel]]:
        metadata, most_tokens = self.metadata, MAX_TOKENS
        segments = paged_segments(metadata)
        if not metadata.spec.is_causal or metadata.max_query_len == 1:
            # Without a mask, each query is a decode of its own.
            segments, prepare = segments.chunked(1, is_causal=False), self._decode
        elif not ((segments.kv_lens - segments.query_lens) % PAGE_SIZE).any():
            prepare = self._prefill  # the vendor tests it only on prefixes of whole pages
        else:
            most_tokens = min(MAX_MASK_ELEMENTS // metadata.max_kv_len, MAX_TOKENS)
            segments, prepare = segments.chunked(most_tokens, is_causal=True), self._mixed
        for group in segments.groups(MAX_SEQUENCES, most_tokens, counts_keys=False):
            table = to_device(page_table(metadata, group), metadata.device)
            paging = {"block_table": table, "context_lens": _on_host(group.kv_lens)}
            yield group, partial(self._attend, paging, *prepare(group))

    def _decode(self, group: Segments) -> tuple[str, Callable[[], dict[str, Any]]]:
        return "_npu_paged_attention", dict

    def _prefill(self, group: Segments) -> tuple[str, Callable[[], dict[str, Any]]]:
        mask = masks.template(Operator.ATB_QLENS, self.metadata.spec.dtype, self.metadata.device)
        options = {"mask": mask, "seq_len": _on_host(group.query_lens)}
        return "_npu_flash_attention_qlens", lambda: options

    def _mixed(self, group: Segments) -> tuple[str, Callable[[], dict[str, Any]]]:
        metadata = self.metadata
        positions, keys = to_device(group.positions, metadata.device), int(group.kv_lens.max())

        def options() -> dict[str, Any]:
            mask = masks.causal(Operator.ATB_SPLITFUSE, metadata.spec.dtype, positions, keys)
            return {"mask": mask, "seq_len": _on_host(group.query_lens)}

        # A small mask is kept for every layer. A large one only ever exists a chunk at a time.
        is_small = metadata.total_queries * metadata.max_kv_len <= MAX_MASK_ELEMENTS
        return "_npu_paged_attention_splitfuse", cache(options) if is_small else options

    def _attend(
        self,
        paging: dict[str, Any],
        name: str,
        options: Callable[[], dict[str, Any]],
        inputs: AttentionInputs,
    ) -> Result:
        caches = {"key_cache": inputs.k, "value_cache": inputs.v}
        return _call(name, self.metadata.spec, inputs.q, **caches, **paging, **options())


def _call(name: str, spec: AttentionSpec, q: torch.Tensor, **options: Any) -> Result:
    """By keyword, since the operators order their arguments differently."""
    q = q.contiguous()
    out = torch.empty_like(q)
    heads = {"num_heads": spec.num_heads, "num_kv_heads": spec.num_kv_heads}
    getattr(torch_npu(), name)(query=q, scale_value=spec.scale, out=out, **heads, **options)
    return out, None


def _on_host(lengths: Ints) -> torch.Tensor:
    return torch.from_numpy(lengths.astype(np.int32))

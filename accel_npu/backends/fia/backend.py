from collections.abc import Iterator
from dataclasses import replace

import torch

from accel import AttentionSpec
from accel.plugin import (
    HALF_DTYPES,
    AttentionImpl,
    AttentionMetadata,
    BatchDescriptor,
    Capabilities,
    DenseKernel,
    Feature,
    Layout,
    Machine,
    dense_as_packed,
)
from accel_npu import masks
from accel_npu.backends.base import MAX_HEADS, MAX_TOKENS, AscendBackend
from accel_npu.backends.fia.call import LATENT_SIZE, ROPE_SIZE
from accel_npu.backends.fia.compressed import CompressedImpl
from accel_npu.backends.fia.eager import PackedImpl, PagedImpl
from accel_npu.backends.fia.fixed import FixedImpl, fits_one_call
from accel_npu.backends.fia.sparse import SparseImpl
from accel_npu.backends.pages import PAGE_SIZE
from accel_npu.device.machine import CANN, FUSED_CHIPS, has_cann

LATENT_HEADS = 1, 2, 4, 8, 16, 32, 64, 128


class FiaBackend(AscendBackend):
    name = "ASCEND_FIA"
    supports_capture = True
    capabilities = Capabilities(
        packages=(CANN,),
        min_version="8.3",
        chips=FUSED_CHIPS,
        dtypes=HALF_DTYPES,
        head_sizes=range(16, 257, 16),
        max_group_size=64,
        block_size_multiple=PAGE_SIZE,
        max_heads=MAX_HEADS,
        max_tokens=MAX_TOKENS,
        takes_device_tables=True,
        features=(
            Feature.WINDOW,
            Feature.TWO_SIDED_WINDOW,
            Feature.SINKS,
            Feature.LSE,
            Feature.CHUNK,
            Feature.INT8_CACHE,
            Feature.LATENT,
            Feature.KEY_INDICES,
        ),
    )

    @classmethod
    def capabilities_on(cls, machine: Machine, spec: AttentionSpec | None = None) -> Capabilities:
        own = cls.capabilities
        if not has_cann(machine, (9, 0)):
            own = replace(own, head_sizes=(64, 128))
        if spec is None:
            return own
        if spec.latent:
            features = *own.features, Feature.OTHER_VALUE_SIZE
            own = replace(own, head_sizes=None, max_group_size=None, features=features)
        return replace(own, refusals=tuple(_refusals(machine, spec)))

    def __init__(self, spec: AttentionSpec, device: torch.device, machine: Machine) -> None:
        super().__init__(spec, device, machine)
        self._is_compressed = bool(spec.latent or spec.kv_dtype)
        self.supports_capture = not (
            spec.layout is Layout.DENSE or self._is_compressed or _splits_pages(spec)
        )
        self._mask = None
        if spec.is_causal or spec.window:  # made now, as its first use may be inside a capture
            self._mask = masks.template(masks.Operator.FIA, torch.int8, device)

    def build_dense(self, descriptor: BatchDescriptor) -> DenseKernel:
        return dense_as_packed(self, descriptor, self.build_varlen)

    def build_varlen(self, metadata: AttentionMetadata) -> AttentionImpl:
        if self._is_compressed:
            kind = SparseImpl if self.spec.has_key_indices else CompressedImpl
            return self.uncapturable(kind(metadata, self._mask, self.machine))
        if metadata.capacity is None:  # its lengths never change, so a graph may keep them
            return self._eager(metadata)
        if self.supports_capture and fits_one_call(metadata):
            return FixedImpl(metadata, self._mask, self.machine, self._eager)
        return self.uncapturable(self._eager(metadata))

    def _eager(self, metadata: AttentionMetadata) -> AttentionImpl:
        if metadata.spec.layout is Layout.PACKED:
            return PackedImpl(metadata, self._mask)
        return PagedImpl(metadata, self._mask, self.machine)


def _splits_pages(spec: AttentionSpec) -> bool:
    return bool(spec.chunk and spec.chunk % PAGE_SIZE)


def _refusals(machine: Machine, spec: AttentionSpec) -> Iterator[str]:
    if spec.layout is Layout.PAGED and _splits_pages(spec):
        yield f"takes a paged chunk that is a multiple of {PAGE_SIZE}, not {spec.chunk}"
    if (spec.latent or spec.kv_dtype is torch.int8) and not has_cann(machine, (9, 0)):
        yield "needs CANN 9.0 or later for latent attention and for an int8 cache"
    if spec.has_key_indices and (not spec.latent or spec.has_sinks or spec.return_lse):
        yield "takes key_indices only for latent attention, with no sinks or return_lse"
    if not spec.latent:
        return
    sizes = LATENT_SIZE + ROPE_SIZE, LATENT_SIZE
    if spec.layout is not Layout.PAGED or (spec.head_size, spec.value_head_size) != sizes:
        yield f"takes latent attention only paged, with keys of {sizes[0]} and values of {sizes[1]}"
    if spec.num_kv_heads != 1 or spec.num_heads not in LATENT_HEADS:
        yield "takes latent attention with one KV head, and a power of two of up to 128 heads"

"""`FLASHINFER_ATTN`: every layout and attention type on FlashInfer's two prefill wrappers."""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

from accel import AttentionSpec, KVCache
from accel.plugin import (
    HALF_DTYPES,
    AttentionImpl,
    AttentionInputs,
    AttentionMetadata,
    Capabilities,
    DenseKernel,
    Feature,
    Ints,
    Layout,
    Machine,
    Result,
    Segments,
    Visibility,
    cdiv,
    compiling,
    indptr,
)
from accel_cuda.backends import flashinfer_wrappers as wrappers
from accel_cuda.backends.support import MultiArchBackend, on_cards
from accel_cuda.backends.varlen import MAX_GRID, CudaVarlenBackend

QUERY_TILE = 128

SINCE_AMPERE = Capabilities(
    packages=("flashinfer",),
    dtypes=HALF_DTYPES,
    head_sizes=(64, 128, 256),
    max_heads=MAX_GRID,
    features=(Feature.WINDOW, Feature.SOFTCAP, Feature.SINKS, Feature.LSE),
)
# Times a cache's scale, a query could leave float16's range.
FP8_CACHE = dataclasses.replace(
    SINCE_AMPERE,
    layouts=(Layout.PAGED,),
    dtypes=(torch.bfloat16,),
    features=(*SINCE_AMPERE.features, Feature.FP8_CACHE),
)
TURING = dataclasses.replace(SINCE_AMPERE, dtypes=(torch.float16,), head_sizes=(64, 128))


class FlashInferBackend(MultiArchBackend, CudaVarlenBackend):
    name = "FLASHINFER_ATTN"
    support = (on_cards(SINCE_AMPERE, "8.0+"), on_cards(FP8_CACHE, "8.0+"), on_cards(TURING, "7.5"))
    supports_capture = True

    def __init__(self, spec: AttentionSpec, device: torch.device, machine: Machine) -> None:
        super().__init__(spec, device, machine)
        self._built: set[str] = set()
        # A module may build and still not launch, above all on Turing. On Hopper a trial would
        # compile both families, for minutes, where most layers need one.
        self.builds_in_first_call = machine.capability != (9, 0)

    def varlen_kernel(self, segments: Segments, page_ids: Ints | None) -> DenseKernel:
        has_fa3 = self.machine.capability == (9, 0) and not self.spec.kv_dtype  # it would round q
        family = "fa3" if has_fa3 and _fills_tiles(segments) else "fa2"
        kernel, scratch_bytes = _Kernel(self.needs_lse), wrappers.scratch_bytes(self.spec)
        queries, keys = segments.query_lens, segments.kv_lens
        with torch.inference_mode(), self._building(family):
            kind = self._kind(family, len(queries), int(queries.sum()))
            kernel.wrapper = wrappers.lend(kind, kernel)
            self._plan(kernel.wrapper, scratch_bytes, queries, keys, page_ids)
        return kernel

    def reads_in_place(self, cache: KVCache) -> bool:
        return cache.key.stride() == cache.value.stride()

    def build_varlen(self, metadata: AttentionMetadata) -> AttentionImpl:
        if metadata.capacity is None:
            return super().build_varlen(metadata)
        self.check_build(metadata.descriptor)
        return _GraphImpl(self, metadata)

    @contextmanager
    def _building(self, module: str) -> Iterator[None]:
        """FlashInfer compiles a module in the first call that needs it."""
        is_built = module in self._built
        with nullcontext() if is_built else compiling(f"FlashInfer's {module} for {self.spec}"):
            yield
        self._built.add(module)

    def _kind(self, family: str, sequences: int, tokens: int) -> wrappers.WrapperKind:
        size = wrappers.index_bytes(self.spec, sequences, tokens)
        return wrappers.WrapperKind(self.device, self.spec.layout is Layout.PAGED, family, size)

    def _plan(
        self,
        wrapper: wrappers.Wrapper,
        scratch_bytes: int,
        query_lens: Ints,
        kv_lens: Ints,
        page_ids: Ints | None,
    ) -> None:
        spec, size = self.spec, 1 if page_ids is None else self.page_size
        lengths = [_host(indptr(query_lens)), _host(indptr(cdiv(kv_lens, size)))]
        paging = {}
        if page_ids is not None:
            in_last_page = np.minimum((kv_lens - 1) % size + 1, kv_lens)
            lengths += [self.int32(page_ids), _host(in_last_page)]
            paging = {"page_size": size}
        wrapper.plan(
            scratch_bytes,
            *lengths,
            num_qo_heads=spec.num_heads,
            num_kv_heads=spec.num_kv_heads,
            head_dim_qk=spec.head_size,
            causal=spec.is_causal,
            sm_scale=spec.scale,
            window_left=Visibility.of(spec).window_size()[0],
            logits_soft_cap=spec.softcap,
            q_data_type=spec.dtype,
            kv_data_type=spec.kv_dtype or spec.dtype,
            **paging,
        )


class _Kernel:
    wrapper: wrappers.Wrapper

    def __init__(self, needs_lse: bool) -> None:
        self._needs_lse = needs_lse

    def __call__(self, inputs: AttentionInputs) -> Result:
        q, k, v, out = inputs.q, inputs.k, inputs.v, inputs.out
        keys = ((k, v),) if self.wrapper.kind.is_paged else (k, v)
        out = q.new_empty(q.shape) if out is None else out  # its own would be zeroed first
        return from_base_2(self.wrapper.run(q, *keys, out=out, return_lse=self._needs_lse))


class _GraphImpl(AttentionImpl):
    """Always the same number of sequences and of rows, at the same addresses.

    Padding, and fully masked rows, become sequences without keys, for which fa2 writes zeros.
    """

    def __init__(self, backend: FlashInferBackend, metadata: AttentionMetadata) -> None:
        assert metadata.capacity is not None
        spec, capacity = metadata.spec, metadata.capacity
        self._backend, self._kernel = backend, _Kernel(backend.needs_lse)
        self._may_split = spec.is_causal and capacity.max_query_len > 1
        self._count = capacity.sequences * (2 if self._may_split else 1) + 1
        # FlashInfer sizes its tiles for the longest query that these two numbers allow.
        tile = QUERY_TILE // 2 if capacity.tokens == self._count - 1 else QUERY_TILE
        rows = capacity.tokens * spec.num_heads + self._count * tile * spec.num_kv_heads
        self._scratch_bytes = wrappers.scratch_bytes(spec, rows)

        sizes = {"qo_indptr_buf": self._count + 1}
        if spec.layout is Layout.PAGED:
            blocks = cdiv(capacity.max_kv_len, metadata.block_size)
            sizes["paged_kv_indptr_buf"] = self._count + 1
            sizes["paged_kv_indices_buf"] = capacity.sequences * blocks
            sizes["paged_kv_last_page_len_buf"] = self._count
            self._slot_mapping = torch.full((metadata.num_kv_tokens,), -1, device=metadata.device)
        else:
            sizes["kv_indptr_buf"] = self._count + 1
        backend.refuse_planning_in_capture()
        with torch.inference_mode(), backend._building("fa2"):
            buffers = {
                name: torch.zeros(size, dtype=torch.int32, device=metadata.device)
                for name, size in sizes.items()
            }
            kind = backend._kind("fa2", self._count, capacity.tokens)
            self._kernel.wrapper = wrappers.Wrapper(kind, **buffers)
            super().__init__(metadata)

    def update(self, metadata: AttentionMetadata) -> None:
        size, segments, page_ids = self._backend.page_size, Segments.of(metadata), None
        kv_lens = metadata.kv_lens.copy()  # packed keys stay where they are, seen or not
        if metadata.spec.layout is Layout.PAGED:
            segments = segments.in_window(metadata, size)
            page_ids = segments.page_ids(metadata, size)
            kv_lens[:] = 0
            kv_lens[segments.sequences] = segments.kv_lens
            self._slot_mapping.copy_(metadata.slot_mapping)
        lens = np.array([metadata.query_lens, kv_lens])
        if self._may_split:
            masked = metadata.visibility.fully_masked_rows(metadata.query_lens, metadata.kv_lens)
            lens = lens.repeat(2, axis=1)
            lens[:, ::2] = masked, np.zeros_like(masked)
            lens[0, 1::2] -= masked
        query_lens, kv_lens = np.pad(lens, ((0, 0), (0, self._count - lens.shape[1])))
        query_lens[-1] = metadata.num_tokens - metadata.total_queries
        self._backend._plan(
            self._kernel.wrapper, self._scratch_bytes, query_lens, kv_lens, page_ids
        )
        self.metadata = metadata

    def store(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        cache.store(k, v, self._slot_mapping)

    def forward(self, inputs: AttentionInputs) -> Result:
        backend = self._backend
        if inputs.cache is None or backend.reads_in_place(inputs.cache):
            return backend.call(self._kernel, inputs)
        with backend._building("fa2 with unequal strides"):
            return backend.call(self._kernel, inputs)


def from_base_2(result: torch.Tensor | tuple[torch.Tensor, torch.Tensor]) -> Result:
    """FlashInfer's kernels give the lse, if asked for it, as a logarithm to base 2."""
    if isinstance(result, torch.Tensor):
        return result, None
    return result[0], result[1] * math.log(2)


def _fills_tiles(segments: Segments) -> bool:
    """fa3 is about twice as fast as fa2, but rounds each sequence up to whole tiles of queries."""
    queries, keys = segments.query_lens, segments.kv_lens.astype(np.float64)
    return bool(2 * queries @ keys >= (queries + -queries % QUERY_TILE) @ keys)


def _host(values: Ints) -> torch.Tensor:
    return torch.from_numpy(values.astype(np.int32))

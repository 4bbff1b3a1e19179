"""`CPU_ATTN`: our C++ kernel, which reads keys and values where they lie."""

from ctypes import CDLL
from functools import cached_property

import numpy as np
import torch

from accel.attn.backend import AttentionBackend
from accel.attn.cache import KVCache
from accel.attn.capabilities import Capabilities, Feature
from accel.attn.impl import AttentionImpl
from accel.attn.inputs import AttentionInputs
from accel.attn.metadata import AttentionMetadata
from accel.attn.spec import Layout
from accel.cpu import compiler, library, threads
from accel.cpu.params import Call, Layer, Step, Tensor
from accel.utils.index import indptr
from accel.utils.tensors import Result


class CpuAttnBackend(AttentionBackend):
    name = "CPU_ATTN"
    capabilities = Capabilities(
        packages=(compiler.PACKAGE,),
        if_absent="the kernel is built on first use; install g++ or clang++, or set CXX",
        layouts=(Layout.PACKED, Layout.PAGED),
        dtypes=(torch.float16, torch.bfloat16, torch.float32),
        head_sizes=range(1, 2049),
        features=(
            Feature.WINDOW,
            Feature.TWO_SIDED_WINDOW,
            Feature.SOFTCAP,
            Feature.SINKS,
            Feature.LSE,
            Feature.OTHER_VALUE_SIZE,
            Feature.NONPOSITIVE_SCALE,
            Feature.UNALIGNED_CACHE,
            Feature.FP8_CACHE,
            Feature.INT8_CACHE,
            Feature.LATENT,
            Feature.TREE_MASK,
            Feature.SPANS,
            Feature.WINDOW_IN_SPANS,
            Feature.CHUNK,
            Feature.ALIBI,
        ),
    )

    def build_varlen(self, metadata: AttentionMetadata) -> AttentionImpl:
        return CpuAttnImpl(metadata, self._layer, library.library())

    @cached_property
    def _layer(self) -> Layer:
        return Layer.of(self.spec, self.block_size)


class CpuAttnImpl(AttentionImpl):
    """The kernel cuts the step into work items at each run, when it knows the number of threads."""

    def __init__(self, metadata: AttentionMetadata, layer: Layer, kernels: CDLL) -> None:
        self._layer, self._kernels = layer, kernels
        super().__init__(metadata)

    def update(self, metadata: AttentionMetadata) -> None:
        super().update(metadata)
        is_paged = metadata.spec.layout is Layout.PAGED
        key_starts = metadata.tables.starts if is_paged else indptr(metadata.kv_lens)
        arrays = metadata.cu_seqlens_q, metadata.kv_lens, key_starts, *metadata.key_ranges_cpu
        contents = [array.astype(np.int64, copy=False).tobytes() for array in arrays]
        blocks = np.asarray(metadata.tables.ids).tobytes() if is_paged else None
        self._step = Step(len(metadata.kv_lens), metadata.num_tokens, *contents, blocks)

    def store(self, k: torch.Tensor, v: torch.Tensor, cache: KVCache) -> None:
        cache.store(k, v, self.metadata.slot_mapping, self._write_cache, (Feature.LATENT,))

    def forward(self, inputs: AttentionInputs) -> Result:
        spec, q, out, lse = self.metadata.spec, inputs.q, inputs.out, None
        if out is None:
            out = q.new_empty((q.shape[0], spec.num_heads, spec.value_head_size))
        tensors = Tensor.of(q), Tensor.of(inputs.k), Tensor.of(inputs.v)
        call = Call(*tensors, out.data_ptr(), torch.get_num_threads(), threads.run_on_team())
        if spec.return_lse:
            lse = q.new_empty(q.shape[:2], dtype=torch.float32)
            call.lse = lse.data_ptr()
        optional = self._optional(inputs)  # which must outlive the call
        for name, tensor in optional.items():
            setattr(call, name, tensor.data_ptr())
        if inputs.mask is not None:
            call.tree = inputs.mask.data_ptr()
            call.tree_row_stride, call.tree_stride = inputs.mask.stride()
        if not self._kernels.attend(self._layer, self._step, call):
            raise MemoryError("CPU_ATTN cannot allocate its scratch space")
        return out, lse

    def _optional(self, inputs: AttentionInputs) -> dict[str, torch.Tensor]:
        """The contiguous tensors of a `Call`, by its names for them."""
        spec, cache, given = self.metadata.spec, inputs.cache, {}
        if inputs.sinks is not None:
            given["sinks"] = inputs.sinks.float().contiguous()
        if inputs.alibi_slopes is not None:
            given["slopes"] = inputs.alibi_slopes.contiguous()
        if cache is not None and (key_scale := cache.key_scale) is not None:
            value_scale = key_scale if cache.value_scale is None else cache.value_scale
            given["key_scales"] = key_scale.expand(spec.num_kv_heads).contiguous()
            given["value_scales"] = value_scale.expand(spec.num_kv_heads).contiguous()
        return given

    def _write_cache(
        self, cache: KVCache, k: torch.Tensor, v: torch.Tensor | None, slots: torch.Tensor
    ) -> None:
        places = slots.data_ptr(), k.shape[0], cache.num_blocks
        for store, rows in ((cache.key, k), (cache.value, v)):
            if rows is not None:
                tensors = Tensor.of(store), Tensor.of(rows)
                self._kernels.write_cache(self._layer, *tensors, rows.shape[2], *places)

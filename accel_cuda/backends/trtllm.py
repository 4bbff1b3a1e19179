"""`TRTLLM_ATTN`: TensorRT-LLM's kernels for data-centre Blackwell, through FlashInfer."""

import dataclasses
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from accel import AttentionType, KVCache
from accel.plugin import (
    AttentionInputs,
    DenseKernel,
    Feature,
    Ints,
    Layout,
    Result,
    Segments,
    Visibility,
    indptr,
)
from accel_cuda.backends.flashinfer import SINCE_AMPERE, from_base_2
from accel_cuda.backends.support import MultiArchBackend, on_cards
from accel_cuda.backends.varlen import MAX_GRID, CudaVarlenBackend

RAGGED = "flashinfer.prefill", "trtllm_ragged_attention_deepseek"
CONTEXT = "flashinfer.prefill", "trtllm_batch_context_with_kv_cache"
DECODE = "flashinfer.decode", "trtllm_batch_decode_with_kv_cache"
PART = "flashinfer-trtllm"

PAGE_SIZES = (16, 32, 64)
RAGGED_HEAD_SIZE = 128  # the least
MAX_DECODE_GROUP = 16  # query heads in one tile
SCRATCH_BYTES = 128 << 20

PAGED = dataclasses.replace(
    SINCE_AMPERE,
    layouts=(Layout.PAGED,),
    block_size_multiple=PAGE_SIZES[0],
    features=(Feature.WINDOW, Feature.SINKS, Feature.LSE),
)
# Far fewer kernels are published for keys outside a cache.
UNPAGED = dataclasses.replace(
    PAGED,
    layouts=(Layout.DENSE, Layout.PACKED),
    dtypes=(torch.bfloat16,),
    features=(Feature.SINKS, Feature.LSE),
)
UNPAGED_FP16 = dataclasses.replace(
    UNPAGED,
    attn_types=(AttentionType.ENCODER, AttentionType.ENCODER_DECODER),
    dtypes=(torch.float16,),
    head_sizes=(64, 128),
)


class TrtllmBackend(MultiArchBackend, CudaVarlenBackend):
    name = "TRTLLM_ATTN"
    support = tuple(on_cards(row, "10.x") for row in (PAGED, UNPAGED, UNPAGED_FP16))
    part = PART
    max_sequences = MAX_GRID
    reads_tails = builds_in_first_call = True

    @property
    def page_size(self) -> int:
        return self.block_size if self.block_size in PAGE_SIZES else PAGE_SIZES[0]

    def reads_in_place(self, cache: KVCache) -> bool:
        """The kernels read values by the keys' strides, and pages lie evenly apart."""
        strides = cache.key.stride()
        is_even = self.block_size in PAGE_SIZES or strides[0] == self.block_size * strides[1]
        return is_even and strides == cache.value.stride()

    def varlen_kernel(self, segments: Segments, page_ids: Ints | None) -> DenseKernel:
        spec, count = self.spec, len(segments)
        queries, keys = int(segments.query_lens.max()), int(segments.kv_lens.max())
        statistics = 8 * spec.num_heads * count * (queries + 256) if self.needs_lse else 0
        call = partial(self._call, SCRATCH_BYTES + statistics)
        options: dict[str, Any] = {"seq_lens": self.int32(segments.kv_lens)}
        if page_ids is not None:
            options |= {
                "block_tables": self.page_table(page_ids, segments.kv_lens),
                "kv_layout": "NHD",
            }
            if queries == 1 and spec.group_size <= MAX_DECODE_GROUP:  # causal or not, it sees all
                decode = partial(call, DECODE, max_seq_len=keys, backend="trtllm-gen", **options)
                return partial(_paged, decode)
        options |= {
            "batch_size": count,
            "max_q_len": queries,
            "max_kv_len": keys,
            "cum_seq_lens_q": self.int32(indptr(segments.query_lens)),
            "cum_seq_lens_kv": self.int32(indptr(segments.kv_lens)),
        }
        if page_ids is not None:
            context = partial(call, CONTEXT, causal=spec.is_causal, **options)
            return partial(_paged, context)
        options |= {"is_causal": spec.is_causal, "o_sf_scale": -1.0, "enable_pdl": None}
        return partial(_ragged, partial(call, RAGGED, **options))

    def _call(
        self, scratch_bytes: int, symbol: tuple[str, str], *tensors: object, **options: object
    ) -> Result:
        function = getattr(importlib.import_module(symbol[0]), symbol[1])
        result = function(
            *tensors,
            workspace_buffer=torch.empty(scratch_bytes, dtype=torch.uint8, device=self.device),
            bmm1_scale=self.spec.scale,
            bmm2_scale=1.0,
            window_left=Visibility.of(self.spec).window_size()[0],
            return_lse=self.needs_lse,
            **options,
        )
        return from_base_2(result)


def _paged(call: Callable[..., Result], inputs: AttentionInputs) -> Result:
    return call(inputs.q.contiguous(), (inputs.k, inputs.v), out=inputs.out)


def _ragged(call: Callable[..., Result], inputs: AttentionInputs) -> Result:
    q, k, v, out = inputs.q, inputs.k, inputs.v, inputs.out
    size = q.shape[-1]
    if size >= RAGGED_HEAD_SIZE:
        return call(q.contiguous(), k.contiguous(), v.contiguous(), out=out)
    wide, lse = call(*(F.pad(x, (0, RAGGED_HEAD_SIZE - size)).contiguous() for x in (q, k, v)))
    return wide[..., :size], lse

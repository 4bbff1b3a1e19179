"""`TRTLLM_ATTN`: TensorRT-LLM's kernels for data-centre Blackwell, through FlashInfer."""

import dataclasses
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from accel import AttentionSpec, AttentionType, KVCache
from accel.plugin import (
    AttentionInputs,
    Capabilities,
    DenseKernel,
    DeviceVarlenBackend,
    Feature,
    Layout,
    Machine,
    Result,
    VarlenTables,
    Visibility,
    quantize,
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
    features=(Feature.WINDOW, Feature.SINKS, Feature.LSE, Feature.DEVICE_VALUES),
    plans_on_device=True,
)
PAGED_FP8 = dataclasses.replace(
    PAGED, dtypes=(torch.bfloat16,), features=(*PAGED.features, Feature.FP8_CACHE)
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


class TrtllmBackend(MultiArchBackend, CudaVarlenBackend, DeviceVarlenBackend):
    name = "TRTLLM_ATTN"
    support = tuple(on_cards(row, "10.x") for row in (PAGED, PAGED_FP8, UNPAGED, UNPAGED_FP16))
    part = PART
    max_sequences = MAX_GRID
    reads_tails = builds_in_first_call = True

    def __init__(self, spec: AttentionSpec, device: torch.device, machine: Machine) -> None:
        super().__init__(spec, device, machine)
        # The library does not say whether its lse counts the sinks.
        self.adds_sinks = spec.layout is Layout.PAGED and not spec.return_lse

    @classmethod
    def capabilities_on(cls, machine: Machine, spec: AttentionSpec | None = None) -> Capabilities:
        row = super().capabilities_on(machine, spec)
        if spec and spec.kv_dtype and not spec.matmul_dtype and row.supports(Feature.FP8_CACHE):
            refusal = "takes an fp8 cache only with matmul_dtype, as its prefill rounds the queries"
            return dataclasses.replace(row, refusals=(refusal,))
        return row

    @property
    def page_size(self) -> int:
        return self.block_size if self.block_size in PAGE_SIZES else PAGE_SIZES[0]

    def reads_in_place(self, cache: KVCache) -> bool:
        """The kernels read values by the keys' strides, and pages lie evenly apart."""
        strides = cache.key.stride()
        is_even = self.block_size in PAGE_SIZES or strides[0] == self.block_size * strides[1]
        return is_even and strides == cache.value.stride()

    def table_kernel(self, tables: VarlenTables) -> DenseKernel:
        spec, count, queries = self.spec, len(tables.kv_lens), tables.max_query_len
        statistics = 8 * spec.num_heads * count * (queries + 256) if self.needs_lse else 0
        call = partial(self._call, SCRATCH_BYTES + statistics)
        options: dict[str, Any] = {"seq_lens": tables.kv_lens}
        if tables.page_table is not None:
            options |= {"block_tables": tables.page_table, "kv_layout": "NHD"}
            if queries == 1 and spec.group_size <= MAX_DECODE_GROUP:  # causal or not, it sees all
                options |= {"max_seq_len": tables.max_kv_len, "backend": "trtllm-gen"}
                return partial(self._paged, partial(call, DECODE, **options))
        options |= {
            "batch_size": count,
            "max_q_len": queries,
            "max_kv_len": tables.max_kv_len,
            "cum_seq_lens_q": tables.cu_seqlens_q,
            "cum_seq_lens_kv": tables.cu_seqlens_k,
        }
        if tables.page_table is not None:
            return partial(self._paged, partial(call, CONTEXT, causal=spec.is_causal, **options))
        options |= {"is_causal": spec.is_causal, "o_sf_scale": -1.0, "enable_pdl": None}
        return partial(_ragged, partial(call, RAGGED, **options))

    def _paged(self, call: Callable[..., Result], inputs: AttentionInputs) -> Result:
        sinks = inputs.sinks if self.adds_sinks else None
        sinks = None if sinks is None else sinks.float().contiguous()
        q, options = inputs.q, dict[str, Any](out=inputs.out, sinks=sinks)
        if inputs.cache is not None and inputs.cache.key_scale is not None:
            # `q` has been multiplied by the keys' scales. The largest goes to the library instead.
            largest = inputs.cache.key_scale.detach().max()
            options |= {"bmm1_scale": (largest * self.spec.scale)[None], "out_dtype": q.dtype}
            q = quantize(q, largest, inputs.k.dtype)
        return call(q.contiguous(), (inputs.k, inputs.v), **options)

    def _call(
        self, scratch_bytes: int, symbol: tuple[str, str], *tensors: object, **options: object
    ) -> Result:
        function = getattr(importlib.import_module(symbol[0]), symbol[1])
        result = function(
            *tensors,
            workspace_buffer=torch.empty(scratch_bytes, dtype=torch.uint8, device=self.device),
            bmm2_scale=1.0,
            window_left=Visibility.of(self.spec).window_size()[0],
            return_lse=self.needs_lse,
            **{"bmm1_scale": self.spec.scale, **options},
        )
        return from_base_2(result)


def _ragged(call: Callable[..., Result], inputs: AttentionInputs) -> Result:
    q, k, v, out = inputs.q, inputs.k, inputs.v, inputs.out
    size = q.shape[-1]
    if size >= RAGGED_HEAD_SIZE:
        return call(q.contiguous(), k.contiguous(), v.contiguous(), out=out)
    wide, lse = call(*(F.pad(x, (0, RAGGED_HEAD_SIZE - size)).contiguous() for x in (q, k, v)))
    return wide[..., :size], lse

"""`TRTLLM_ATTN`: TensorRT-LLM's kernels for data-centre Blackwell, through FlashInfer."""

import dataclasses
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from accel.attn.limits import Feature
from accel.attn.tensors import Result

from accel.attn.spec import AttentionType, Layout
from accel.attn.tables import offsets, ranges
from accel_cuda.adapter.launch import Kernel, from_base_2
from accel_cuda.adapter.sequences import Sequences, int32, window_reach
from accel_cuda.adapter.support import CardBackend, on_cards
from accel_cuda.adapter.varlen import MAX_GRID, VarlenBackend
from accel_cuda.backends import flashinfer

RAGGED = "flashinfer.prefill", "trtllm_ragged_attention_deepseek"
CONTEXT = "flashinfer.prefill", "trtllm_batch_context_with_kv_cache"
DECODE = "flashinfer.decode", "trtllm_batch_decode_with_kv_cache"
PART = "flashinfer-trtllm"

PAGE_SIZES = (16, 32, 64)
RAGGED_HEAD_SIZE = 128  # the least
MAX_DECODE_GROUP = 16  # query heads in one tile
SCRATCH_BYTES = 128 << 20

PAGED = dataclasses.replace(
    flashinfer.LIMITS,
    layouts=(Layout.PAGED,),
    block_size_multiple=PAGE_SIZES[0],
    lacks=(*flashinfer.LIMITS.lacks, Feature.SOFTCAP),
)
# Far fewer kernels are published for keys outside a cache.
UNPAGED = dataclasses.replace(
    PAGED,
    layouts=(Layout.DENSE, Layout.PACKED),
    dtypes=(torch.bfloat16,),
    lacks=(*PAGED.lacks, Feature.WINDOW),
)
UNPAGED_FP16 = dataclasses.replace(
    UNPAGED,
    attn_types=(AttentionType.ENCODER, AttentionType.ENCODER_DECODER),
    dtypes=(torch.float16,),
    head_sizes=(64, 128),
)


class TrtllmBackend(CardBackend, VarlenBackend):
    name = "TRTLLM_ATTN"
    support = tuple(on_cards(limits, "10.x") for limits in (PAGED, UNPAGED, UNPAGED_FP16))
    part = PART
    max_sequences = MAX_GRID
    reads_tails = builds_in_first_call = True

    def _reads_in_place(self, k: torch.Tensor, v: torch.Tensor, block_size: int) -> bool:
        # The kernels read values by the keys' strides, and other block sizes are cut into pages.
        return k.stride() == v.stride() and (block_size in PAGE_SIZES or k.is_contiguous())

    def _kernel(self, sequences: Sequences) -> Kernel:
        spec, on_device = self.spec, partial(int32, device=self.device)
        count, queries = len(sequences.query_lens), int(sequences.query_lens.max())
        keys = int(sequences.kv_lens.max())
        statistics = 8 * spec.num_heads * count * (queries + 256) if self._needs_lse else 0
        call = partial(self._call, SCRATCH_BYTES + statistics)
        options: dict[str, Any] = {"seq_lens": on_device(sequences.kv_lens)}
        if sequences.block_ids is not None:
            sequences = _in_pages(sequences)
            options |= {"block_tables": on_device(sequences.padded_table()), "kv_layout": "NHD"}
            if queries == 1 and spec.group_size <= MAX_DECODE_GROUP:  # causal or not, it sees all
                decode = partial(call, DECODE, max_seq_len=keys, backend="trtllm-gen", **options)
                return partial(_paged, decode, sequences.block_size)
        options |= {
            "batch_size": count,
            "max_q_len": queries,
            "max_kv_len": keys,
            "cum_seq_lens_q": on_device(offsets(sequences.query_lens)),
            "cum_seq_lens_kv": on_device(offsets(sequences.kv_lens)),
        }
        if sequences.block_ids is not None:
            context = partial(call, CONTEXT, causal=spec.is_causal, **options)
            return partial(_paged, context, sequences.block_size)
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
            window_left=window_reach(self.spec),
            return_lse=self._needs_lse,
            **options,
        )
        return from_base_2(result)


def _paged(
    call: Callable[..., Result],
    page_size: int,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor | None,
) -> Result:
    if k.shape[1] != page_size:
        k, v = (x.view(-1, page_size, *x.shape[2:]) for x in (k, v))
    return call(q.contiguous(), (k, v), out=out)


def _ragged(
    call: Callable[..., Result],
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor | None,
) -> Result:
    size = q.shape[-1]
    if size >= RAGGED_HEAD_SIZE:
        return call(q.contiguous(), k.contiguous(), v.contiguous(), out=out)
    wide, lse = call(*(F.pad(x, (0, RAGGED_HEAD_SIZE - size)).contiguous() for x in (q, k, v)))
    return wide[..., :size], lse


def _in_pages(sequences: Sequences) -> Sequences:
    """Blocks of a size that has no kernel, as several pages each."""
    assert sequences.block_ids is not None
    if sequences.block_size in PAGE_SIZES:
        return sequences
    pages = sequences._replace(block_size=PAGE_SIZES[0])
    per_block = sequences.block_size // pages.block_size
    every = (sequences.block_ids[:, None] * per_block + np.arange(per_block)).ravel()
    used = ranges(offsets(sequences.block_counts)[:-1] * per_block, pages.block_counts)
    return pages._replace(block_ids=every[used])

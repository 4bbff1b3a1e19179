"""What a spec fixes when any of the attention kernels is compiled. No length is fixed."""

from dataclasses import dataclass
from typing import Any

import torch

from accel import AttentionSpec
from accel.plugin import Layout


@dataclass(frozen=True, kw_only=True)
class AttentionTraits:
    """Each field is a member of the C++ `Config`, in upper case. A kernel adds its own."""

    bf16: bool  # else fp16
    cache_bytes: int  # of a key's or a value's element: 2, or 1 if fp8 or int8
    int8_cache: bool
    head_size: int
    value_head_size: int
    group: int  # query heads that share a tile: those of one KV head, unless block-sparse
    unpacked_group: int  # 1, unless each query head counts as a KV head; then those of a real one
    dense: bool
    paged: bool
    block_size: int
    windowed: bool  # whether a KV tile's first keys may be hidden
    chunked: bool
    spans: bool
    window_in_spans: bool
    sparse_block: int  # or 0
    alibi: bool
    softcap: bool
    sinks: bool
    masked: bool  # by a key mask if dense, else by a tree

    @staticmethod
    def fields_of(spec: AttentionSpec, block_size: int, masked: bool = False) -> dict[str, Any]:
        is_paged = spec.layout is Layout.PAGED
        # Each head has its own block mask, and a job lies within one block of queries.
        group = 1 if spec.sparse_block else spec.group_size
        return {
            "bf16": spec.dtype is torch.bfloat16,
            "cache_bytes": (spec.kv_dtype or spec.dtype).itemsize,
            "int8_cache": spec.kv_dtype is torch.int8,
            "head_size": spec.head_size,
            "value_head_size": spec.value_head_size,
            "group": group,
            "unpacked_group": spec.group_size // group,
            "dense": spec.layout is Layout.DENSE,
            "paged": is_paged,
            "block_size": block_size if is_paged else 1,
            "windowed": bool(spec.window or spec.chunk or spec.sparse_block),
            "chunked": spec.chunk is not None,
            "spans": spec.has_spans,
            "window_in_spans": spec.window_in_spans,
            "sparse_block": spec.sparse_block or 0,
            "alibi": spec.has_alibi,
            "softcap": spec.softcap is not None,
            "sinks": spec.has_sinks,
            "masked": masked if spec.layout is Layout.DENSE else spec.has_mask,
        }

    @property
    def widest(self) -> int:
        return max(self.head_size, self.value_head_size)

    @property
    def small_blocks(self) -> bool:
        """Whether a block is no whole number of 8-row TMA boxes, so that `cp.async` must gather."""
        return self.paged and self.block_size % 8 != 0

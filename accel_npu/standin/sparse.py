"""`npu_sparse_flash_attention`, in the BSND layout."""

from typing import Any

import torch

from accel_npu.standin import arithmetic, device
from accel_npu.standin.operator import require, require_contiguous, require_unused

Tensor = torch.Tensor


def npu_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    *,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    sparse_mode: int = 3,
    attention_mode: int = 0,
    **others: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    require_unused(others)
    require(device.current().has_cann(9, 0), "this release does not have it")
    require(attention_mode == 2, "attention_mode must be 2")
    require(sparse_mode == 0, "the stand-in models only sparse_mode 0")
    require(query.ndim == key.ndim == 4 and key.shape == value.shape, "BSND has 4 axes")
    require(len(query) == len(key) and key.shape[2] == 1, "there must be one KV head")
    require(query.dtype is key.dtype and query.dtype in arithmetic.HALF, "it takes half precision")
    require_contiguous(query=query, key=key, value=value, sparse_indices=sparse_indices)
    require(sparse_indices.dtype is torch.int32, "sparse_indices must be int32")
    is_shaped = sparse_indices.ndim == 4 and sparse_indices.shape[:3] == (*query.shape[:2], 1)
    require(is_shaped and sparse_indices.numel(), "sparse_indices must be (B, S, 1, count)")
    is_valid = (sparse_indices >= 0) & (sparse_indices < key.shape[1])
    require((is_valid[..., :-1] >= is_valid[..., 1:]).all(), "valid indices must come first")
    queries, keys = arithmetic.with_rope(query, query_rope, key, key_rope, query.shape[2])
    out = torch.empty_like(query)
    for b in range(len(query)):
        for i in range(query.shape[1]):
            picked = sparse_indices[b, i][is_valid[b, i]].long()
            q, k, v = queries[b, i : i + 1], keys[b, picked], value[b, picked]
            out[b, i] = arithmetic.attend(q, k, v, scale_value)[0][0]
    return out, torch.empty(0), torch.empty(0)

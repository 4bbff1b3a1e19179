"""`npu_fused_infer_attention_score` and its `_v2`, in TND and, for int8 decode, in BSND."""

import math
from collections.abc import Callable
from typing import Any

import torch

from accel_npu.standin import arithmetic, device
from accel_npu.standin.operator import Operator, require, require_contiguous, require_unused

WORKSPACE_BYTES = 1024
Outputs = tuple[torch.Tensor, torch.Tensor]


def first_version(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    atten_mask: torch.Tensor | None = None,
    actual_seq_lengths: list[int] | None = None,
    actual_seq_lengths_kv: list[int] | None = None,
    block_table: torch.Tensor | None = None,
    query_rope: torch.Tensor | None = None,
    key_rope: torch.Tensor | None = None,
    key_antiquant_scale: torch.Tensor | None = None,
    value_antiquant_scale: torch.Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = arithmetic.UNBOUNDED,
    next_tokens: int = arithmetic.UNBOUNDED,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    block_size: int = 0,
    softmax_lse_flag: bool = False,
    **others: Any,
) -> Outputs:
    require_unused(others)
    require(device.current().has_cann(8, 3), "TND attention needs CANN 8.3 (error 561002)")
    require(input_layout in ("TND", "BSND"), f"the stand-in does not model {input_layout}")
    require(query.dtype in arithmetic.HALF, f"the query must be half precision, not {query.dtype}")
    require(key.shape == value.shape and key.ndim == 3, "key and value need one 3-D shape")
    require_contiguous(query=query, key=key, value=value, mask=atten_mask, table=block_table)
    size, scales = query.shape[-1], (key_antiquant_scale, value_antiquant_scale)
    if is_padded := input_layout == "BSND":
        require(query.ndim == 4 and query.shape[1] == 1, "a paged int8 cache takes one query each")
        require(block_table is not None and query_rope is None, "the stand-in models only paging")
        require(not sparse_mode, "one-token queries ignore sparse_mode")
        require(max(actual_seq_lengths_kv or [0]) <= 2**18, "decode takes up to 262144 keys")
        require(size % 32 == 0, "an int8 cache needs a head size that is a multiple of 32")
        key, value = (
            _dequantised(x, s, query.dtype) for x, s in zip((key, value), scales, strict=True)
        )
        query, actual_seq_lengths = query[:, 0], list(range(1, len(query) + 1))
    else:
        require(all(x is None for x in scales), "TND takes no quantised cache")
    require(query.ndim == 3 and len(query) <= 2**20, "the query must be (T, N, D), T to 1048576")
    require(key.dtype is value.dtype is query.dtype, "query, key and value need one dtype")
    kv_heads = num_key_value_heads or (num_heads if block_table is None else 0)
    arithmetic.check_heads(query, num_heads, kv_heads)
    if query_rope is not None or key_rope is not None:
        require(kv_heads == 1 and device.current().has_cann(9, 0), "rope needs one KV head")
        query, key = arithmetic.with_rope(query, query_rope, key, key_rope, num_heads)
    else:
        sizes = range(16, 257, 16) if device.current().has_cann(9, 0) else (64, 128, 192)
        require(size in sizes, f"the head size must be in {sizes}, not {size}")
        require(num_heads // kv_heads <= 64, "at most 64 heads may share a KV head")
    require(sparse_mode in (0, 3, 4), f"TND takes sparse_mode 0, 3 or 4, not {sparse_mode}")
    require(sparse_mode or atten_mask is None, "TND takes no mask in sparse_mode 0")
    require(
        atten_mask is None or atten_mask.dtype in (torch.bool, torch.int8, torch.uint8),
        "atten_mask must be bool, int8 or uint8",
    )
    rows = arithmetic.spans("actual_seq_lengths", actual_seq_lengths, len(query))
    require(len(rows) <= 4096, "there may be at most 4096 sequences")
    read = _reader(
        key, (kv_heads, query.shape[-1]), actual_seq_lengths_kv, len(rows), block_table, block_size
    )

    parts = []
    for i, own in enumerate(rows):
        q, k, v, bias = query[own], read(key, i), read(value, i), None
        require(sparse_mode != 3 or len(q) <= len(k), "sparse_mode 3 needs a key per query")
        if sparse_mode:
            band = sparse_mode, pre_tokens, next_tokens
            bias = arithmetic.compressed_bias(atten_mask, *band, len(q), len(k))
        parts.append(arithmetic.attend(q, k, v, scale, bias))
    out, top, total = (torch.cat(part) for part in zip(*parts, strict=True))
    lse = (top + total.log()).nan_to_num(math.inf, math.inf, math.inf)[..., None]
    if is_padded:
        out, lse = out[:, None], lse[..., None]
    return out.to(query.dtype).contiguous(), lse if softmax_lse_flag else torch.empty(0)


def _dequantised(
    store: torch.Tensor, scale: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    require(store.dtype is torch.int8, "the stand-in models BSND only for an int8 cache")
    require(scale is not None and scale.shape == (1,), "the stand-in models one scale a tensor")
    assert scale is not None
    require(scale.dtype is dtype, "a scale must have the query's dtype")
    return store.to(dtype) * scale


def second_version(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    *,
    actual_seq_qlen: list[int] | None = None,
    actual_seq_kvlen: list[int] | None = None,
    learnable_sink: torch.Tensor | None = None,
    num_query_heads: int = 1,
    softmax_scale: float = 1.0,
    return_softmax_lse: bool = False,
    **shared: Any,
) -> Outputs:
    renamed = "actual_seq_lengths", "actual_seq_lengths_kv", "num_heads", "scale"
    require_unused({name: None for name in (*renamed, "softmax_lse_flag") if name in shared})
    out, lse = first_version(
        query,
        key,
        value,
        actual_seq_lengths=actual_seq_qlen,
        actual_seq_lengths_kv=actual_seq_kvlen,
        num_heads=num_query_heads,
        scale=softmax_scale,
        softmax_lse_flag=True,
        **shared,
    )
    if (sink := learnable_sink) is not None:
        require(sink.dtype is query.dtype is torch.bfloat16, "sinks and query must be bfloat16")
        require(sink.shape == (num_query_heads,), "there must be one sink per head")
        require(query.shape[-1] <= 128, "sinks need a head size of up to 128")
        require(not return_softmax_lse, "the vendor does not say whether the lse counts sinks")
        require_contiguous(learnable_sink=sink)
        out = (out * torch.sigmoid(lse - sink.float()[:, None])).to(out.dtype)
    return out, lse if return_softmax_lse else torch.empty(0)


KERNELS: dict[str, Callable[..., Outputs]] = {
    "npu_fused_infer_attention_score": first_version,
    "npu_fused_infer_attention_score_v2": second_version,
}


def with_companions(name: str, kernel: Callable[..., Outputs]) -> dict[str, Operator]:
    """The operator, its `.out` overload, and the call that allocates its workspace."""

    def into(
        *args: Any, out: list[torch.Tensor], workspace: torch.Tensor | None = None, **kwargs: Any
    ) -> Outputs:
        require(workspace is None or len(workspace) >= WORKSPACE_BYTES, "the workspace is short")
        with torch.inference_mode():
            for target, result in zip(out, kernel(*args, **kwargs), strict=True):
                same = (target.shape, target.dtype) == (result.shape, result.dtype)
                require(same, f"out must be {result.dtype} shaped {tuple(result.shape)}")
                require_contiguous(out=target)
                target.copy_(result)
        return out[0], out[1]

    def workspace(*args: Any, **kwargs: Any) -> torch.Tensor:
        kernel(*args, **kwargs)  # for its checks
        return torch.empty(WORKSPACE_BYTES, dtype=torch.uint8)

    operator, workspace_name = Operator(name, kernel), f"_{name}_get_max_workspace"
    vars(operator)["out"] = Operator(f"{name}.out", into)
    return {name: operator, workspace_name: Operator(workspace_name, workspace)}


def _reader(
    key: torch.Tensor,
    row: tuple[int, int],
    lengths: list[int] | None,
    count: int,
    table: torch.Tensor | None,
    block_size: int,
) -> Callable[[torch.Tensor, int], torch.Tensor]:
    """Gives a sequence's keys or values. Their lengths are cumulative only without a table."""
    require(lengths is not None and len(lengths) == count, "each sequence needs a key length")
    assert lengths is not None
    if table is None:
        require(key.shape[1:] == row, f"keys must be (T, {row[0]}, {row[1]})")
        spans = arithmetic.spans("actual_seq_lengths_kv", lengths, len(key))
        return lambda store, i: store[spans[i]]
    require(block_size == 128, f"only block_size 128 suits every release, not {block_size}")
    require(key.shape[1:] == (128, math.prod(row)), "the cache must be (blocks, 128, Nkv * D)")
    require(key.shape[2] <= 65535 and key.numel() < 2**31, "the cache is too large")
    arithmetic.check_table(table, lengths, block_size)
    listed = sum(math.ceil(length / block_size) for length in lengths)
    require(listed <= len(key), f"the tables list {listed} blocks, but the cache has {len(key)}")
    return lambda store, i: arithmetic.read_blocks(store, table[i], lengths[i]).unflatten(
        1, (row[0], store.shape[2] // row[0])
    )

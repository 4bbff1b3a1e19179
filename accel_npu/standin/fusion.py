"""`npu_fusion_attention`, in the BSND and TND layouts."""

from functools import partial
from typing import Any

import torch

from accel_npu.standin import arithmetic, device
from accel_npu.standin.operator import require, require_contiguous, require_unused

REPEATS = 8  # the statistics' last axis holds one value this many times


def npu_fusion_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    head_num: int,
    input_layout: str,
    *,
    pse: torch.Tensor | None = None,
    atten_mask: torch.Tensor | None = None,
    scale: float = 1.0,
    pre_tockens: int = arithmetic.UNBOUNDED,
    next_tockens: int = arithmetic.UNBOUNDED,
    actual_seq_qlen: list[int] | None = None,
    actual_seq_kvlen: list[int] | None = None,
    sparse_mode: int = 0,
    **others: Any,
) -> tuple[Any, ...]:
    require_unused(others)
    require(device.current().capture is None, "it cannot be captured")
    axes = {"BSND": 4, "TND": 3}.get(input_layout)
    require(axes, f"the stand-in models only BSND and TND, not {input_layout}")
    require(query.ndim == key.ndim == axes, f"{input_layout} has {axes} axes")
    require(key.shape == value.shape, "key and value need one shape")
    require(query.dtype in (*arithmetic.HALF, torch.float32), f"it takes no {query.dtype}")
    same = (x is None or x.dtype is query.dtype for x in (key, value, pse))
    require(all(same), "query, key, value and pse need one dtype")
    require(0 < query.shape[-1] == key.shape[-1] <= 768, "the head size must be one of 1 to 768")
    require(all(0 < x.shape[-3] <= 2**20 for x in (query, key)), "lengths run from 1 to 1048576")
    require_contiguous(query=query, key=key, value=value, pse=pse, atten_mask=atten_mask)
    arithmetic.check_heads(query, head_num, key.shape[-2])
    mode = 0 if atten_mask is None else sparse_mode  # silently, as on the device
    require(mode in (1, 3, 4) or atten_mask is None, f"the stand-in does not model mode {mode}")
    require(
        atten_mask is None or atten_mask.dtype in (torch.bool, torch.uint8),
        "atten_mask must be bool or uint8",
    )
    if input_layout == "TND":
        require(pse is None and mode != 1, "the stand-in models no pse or full mask with TND")
        rows = arithmetic.spans("actual_seq_qlen", actual_seq_qlen, len(query))
        keys = arithmetic.spans("actual_seq_kvlen", actual_seq_kvlen, len(key))
        require(len(rows) == len(keys) <= 1024, "both lists need one length, of up to 1024")
        sequences = [(query[a], key[b], value[b]) for a, b in zip(rows, keys, strict=True)]
    else:
        require(len(query) == len(key), "query and key need one batch size")
        sequences = list(zip(query, key, value, strict=True))
    full = _full_bias(query, key, pse, atten_mask if mode == 1 else None, scale)

    parts = []
    for i, (q, k, v) in enumerate(sequences):
        bias: arithmetic.Bias | None = None
        if mode in (3, 4):
            require(full is None, "the stand-in models no pse with a compressed mask")
            band = mode, pre_tockens, next_tockens
            bias = arithmetic.compressed_bias(atten_mask, *band, len(q), len(k))
        elif full is not None:
            bias = partial(torch.index_select, full[i], 1)
        parts.append(arithmetic.attend(q, k, v, scale, bias))
    outs, *statistics = zip(*parts, strict=True)
    # Each sequence's statistics lie head by head, even where the shape says (T, N).
    shape = query.shape[:2] if input_layout == "TND" else (len(query), head_num, -1)
    top, total = (
        torch.cat([x.detach().T.flatten() for x in each]).view(shape) for each in statistics
    )
    top, total = (x[..., None].expand(*x.shape, REPEATS).contiguous() for x in (top, total))
    out = torch.cat(outs).to(query.dtype).contiguous().view(query.shape)
    return out, top, total, query.new_empty(0), 0, 0, 0


def _full_bias(
    query: torch.Tensor,
    key: torch.Tensor,
    pse: torch.Tensor | None,
    mask: torch.Tensor | None,
    scale: float,
) -> torch.Tensor | None:
    """`[batch, heads or 1, queries, keys]`. The pse is added to the scores before the scale."""
    if pse is None and mask is None:
        return None
    batch, queries, heads, _ = query.shape
    plane, bias = (queries, key.shape[1]), torch.zeros(batch, 1, 1, 1)
    if mask is not None:
        forms = [(*lead, *plane) for lead in ((batch, heads), (batch, 1), (1, 1), ())]
        require(mask.shape in forms, f"atten_mask must be one of {forms}, got {mask.shape}")
        bias = bias + arithmetic.hiding(mask != 0)
    if pse is not None:
        forms = [(batch, heads, *plane), (batch, heads, 1, plane[1]), (1, heads, *plane)]
        require(pse.shape in forms, f"pse must be one of {forms}, got {pse.shape}")
        bias = bias + pse.float() * scale
    return bias.expand(-1, -1, *plane)

"""Dense attention on FusedSDPA."""

import math
from collections.abc import Callable

import torch
from accel.attn.portable.dense import SWAMPING_BIAS

from accel.attn.spec import AttentionSpec
from accel_hpu.backends.fused import fused_attention, joined, query_tiles
from accel_hpu.backends.visibility import MASKED, as_bias, key_range, within

FAR_FROM_ZERO = 128  # a row whose largest bias is past this is shifted, lest it drown the scores


def attend_dense(
    spec: AttentionSpec,
    kernel: Callable[..., torch.Tensor],
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
) -> torch.Tensor:
    batch, queries, keys = len(q), q.shape[1], k.shape[1]
    is_causal = spec.is_causal and queries > 1
    has_window = spec.window is not None and spec.window < max(queries, keys)
    if mask is None and not has_window and (not is_causal or queries == keys):
        return fused_attention(kernel, q, k, v, spec.scale, is_causal)
    if mask is not None and mask.dtype not in (torch.bool, q.dtype):
        q, k, v = q.float(), k.float(), v.float()  # the kernel takes one dtype for all four

    heads, rows = (1, 1) if mask is None else mask.shape[1:3]
    tiles = [slice(None)]
    if is_causal or has_window or heads > 1 or rows > 1:
        tiles = list(query_tiles(queries, batch * heads * keys * q.element_size()))
    outs = []
    for tile in tiles:
        part = mask if mask is None or rows == 1 else mask[:, :, tile]
        if is_causal or has_window:
            positions = torch.arange(keys - queries, keys, device=q.device)[tile]
            visible = within(*key_range(spec, positions, torch.full_like(positions, keys)), keys)
            part = _restricted(part, visible[None, None])
        assert part is not None
        outs.append(_attend_masked(spec, kernel, q[:, tile], k, v, part))
    return joined(outs, 1).to(spec.dtype)


def _restricted(mask: torch.Tensor | None, visible: torch.Tensor) -> torch.Tensor:
    if mask is None:
        return visible
    return mask & visible if mask.dtype is torch.bool else torch.where(visible, mask, -math.inf)


def _attend_masked(
    spec: AttentionSpec,
    kernel: Callable[..., torch.Tensor],
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor,
) -> torch.Tensor:
    """A row with no visible key is shown them all, and its output is then cleared."""
    if mask.dtype is torch.bool:
        is_blind = ~mask.any(-1, keepdim=True)
        bias = as_bias(mask | is_blind, q.dtype)
    else:
        mask = mask.to(torch.promote_types(mask.dtype, q.dtype))
        top = mask.amax(-1, keepdim=True)
        is_blind = top == -math.inf
        shifted = mask - torch.where(top.abs() > FAR_FROM_ZERO, top, 0)
        bias = shifted.masked_fill(is_blind, 0).clamp(min=MASKED).to(q.dtype)
        # Under a bias this low, exact arithmetic too leaves nothing of the scores.
        q = q.masked_fill((top < SWAMPING_BIAS).transpose(1, 2), 0)
    out = fused_attention(kernel, q, k, v, spec.scale, bias)
    return out.masked_fill(is_blind.transpose(1, 2), 0)

"""Some queries over some keys, under a mask that is already made: fused, or by plain arithmetic."""

import math
from typing import Protocol

import torch

from accel.attn.mask import to_bias
from accel.attn.merge import normalise
from accel.attn.spec import AttentionSpec
from accel.utils.tensors import Result, accumulator_dtype


class FusedKernel(Protocol):
    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        bias: torch.Tensor | None,
        is_causal: bool,
        needs_lse: bool,
    ) -> Result:
        """Tensors are `[batch, heads, tokens, size]`, and keys may have fewer heads.

        `is_causal` comes only with equal lengths and no bias. Every row of the bias shows a key.
        """


def attend_tile(
    spec: AttentionSpec,
    fused: FusedKernel | None,
    needs_lse: bool,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
) -> Result:
    """Tensors are `[batch, tokens, heads, size]`. The mask has four axes, and every key."""
    if mask is None and fused:
        return call_fused(fused, q, k, v, None, False, needs_lse)
    if mask is None or (fused is None and mask.dtype is torch.bool):
        return _arithmetic(spec, q, k, v, mask)
    bias = to_bias(mask, q.dtype)
    q = bias.prepare_queries(q)
    if fused is None:
        out, lse = _arithmetic(spec, q, k, v, bias.values)
    else:
        out, lse = call_fused(fused, q, k, v, bias.values, False, needs_lse)
    return bias.correct_output(out), None if lse is None else bias.correct_lse(lse)


def call_fused(
    fused: FusedKernel,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    bias: torch.Tensor | None,
    is_causal: bool,
    needs_lse: bool,
) -> Result:
    q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
    out, lse = fused(q, k, v, bias, is_causal, needs_lse)
    return out.transpose(1, 2), lse.transpose(1, 2) if needs_lse and lse is not None else None


def _arithmetic(
    spec: AttentionSpec,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
) -> Result:
    exact = accumulator_dtype(q.dtype)
    groups = (spec.num_kv_heads, spec.group_size)
    scaled = q.to(exact).unflatten(2, groups) * spec.scale
    scores = torch.einsum("bigrd,bjgd->bgrij", scaled, k.to(exact)).flatten(1, 2)
    if spec.softcap is not None:
        scores = torch.tanh(scores / spec.softcap) * spec.softcap
    if mask is not None:
        is_bool = mask.dtype is torch.bool
        scores = torch.where(mask, scores, -math.inf) if is_bool else scores + mask
    weights, lse = normalise(scores)
    out = torch.einsum("bgrij,bjgd->bigrd", weights.to(exact).unflatten(1, groups), v.to(exact))
    return out.flatten(2, 3).to(q.dtype), lse.transpose(1, 2)

"""Joining attention over disjoint sets of keys."""

import math
from collections.abc import Sequence

import torch

from accel.errors import InvalidInputError
from accel.utils import checks
from accel.utils.tensors import accumulator_dtype


def merge_attention(
    outs: Sequence[torch.Tensor] | torch.Tensor, lses: Sequence[torch.Tensor] | torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """The `(out, lse)` of attention over all the parts' keys.

    Each `out` is `[..., heads, size]` and each `lse` is `[..., heads]`, in float32. A part whose
    `lse` is `-inf` saw no key and is left out. Give sinks to one part only.
    """
    _check_parts(outs, lses)
    exact = accumulator_dtype(outs[0].dtype)
    weights, lse = normalise(torch.stack(list(lses), -1).to(exact))
    out = torch.zeros_like(outs[0], dtype=exact, memory_format=torch.contiguous_format)
    for part, weight in zip(outs, weights.split(1, -1), strict=True):
        out = out + torch.where(weight == 0, 0, part) * weight
    return out.to(outs[0].dtype), lse.float()


def normalise(logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Softmax and log-sum-exp of the last axis. All `-inf` gives zeros and finite gradients."""
    top = logits.detach().amax(-1, keepdim=True)
    is_empty = top == -math.inf
    weights = (logits - top.masked_fill(is_empty, 0)).exp()
    total = weights.sum(-1, keepdim=True).masked_fill(is_empty, 1)
    return weights / total, (top + total.log()).squeeze(-1)


def add_sinks(
    out: torch.Tensor, lse: torch.Tensor, sinks: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """A sink is one more part, whose output is zero."""
    weights, total = normalise(torch.stack([lse, sinks.to(lse.dtype).expand_as(lse)], -1))
    return (out * weights[..., :1]).to(out.dtype), total


def _check_parts(
    outs: Sequence[torch.Tensor] | torch.Tensor, lses: Sequence[torch.Tensor] | torch.Tensor
) -> None:
    for name, parts in (("outs", outs), ("lses", lses)):
        is_list = parts.ndim if isinstance(parts, torch.Tensor) else isinstance(parts, Sequence)
        if not is_list or not len(parts):
            raise InvalidInputError(f"{name} must be a list of one or more tensors")
    if len(outs) != len(lses):
        raise InvalidInputError(f"outs has {len(outs)} parts but lses has {len(lses)}")
    first = outs[0]
    checks.check_is_tensor("outs[0]", first)
    if not first.is_floating_point() or not first.ndim:
        raise InvalidInputError("outs must hold float tensors shaped [..., heads, size]")
    shape, device = first.shape, first.device
    for i, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        checks.check_tensor(f"outs[{i}]", out, shape, "..., heads, size", first.dtype, device)
        checks.check_tensor(f"lses[{i}]", lse, shape[:-1], "..., heads", torch.float32, device)

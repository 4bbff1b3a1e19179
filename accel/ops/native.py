"""The meaning of each operator, in plain torch. It serves every input on every platform."""

import torch
import torch.nn.functional as F

from accel.utils.tensors import accumulator_dtype


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    exact = x.to(accumulator_dtype(x.dtype))
    return weight * (exact * torch.rsqrt(exact.pow(2).mean(-1, keepdim=True) + eps)).to(x.dtype)


def fused_add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps), total


def rotary_embedding(
    q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    def rotated(x: torch.Tensor) -> torch.Tensor:
        turning, rest = x[..., : cos.shape[1]], x[..., cos.shape[1] :]
        first, second = turning.chunk(2, -1)
        turned = turning * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
        return torch.cat([turned, rest], -1) if rest.shape[-1] else turned

    return rotated(q), rotated(k)


def silu_and_mul(x: torch.Tensor) -> torch.Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up

"""The norms, the gate and the rotary product. Each rounds once, at its end."""

import torch

from accel_npu.standin import arithmetic, device
from accel_npu.standin.operator import require, require_contiguous

Tensor = torch.Tensor


def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    require(gamma.dtype in (input.dtype, torch.float32), "gamma is float32 or of the input's dtype")
    return _norm(input, gamma, epsilon)


def npu_add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    _check(x1, x2, gamma)
    require(x1.shape == x2.shape, "x1 and x2 need one shape")
    total = (x1.double() + x2.double()).to(x1.dtype)
    return *_norm(total, gamma, epsilon), total


def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    _check(input)
    require_contiguous(input=input)
    require(input.shape[dim] % 2 == 0, "the size to halve must be even")
    gate, up = input.double().chunk(2, dim)
    return (gate * up / (1 + (-gate).exp())).to(input.dtype)


def npu_rotary_mul(input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half") -> Tensor:
    _check(input, r1, r2)
    require(rotary_mode == "half", "the stand-in models only the mode 'half'")
    require(input.ndim == 4, "the stand-in models only the BSND layout")
    batch, tokens, heads, size = input.shape
    require(size % 2 == 0 and size < 896, "the head size must be even and below 896")
    require(batch < 1000 and heads < 1000, "the batch and the heads must be below 1000")
    require(r1.shape == r2.shape == (1, tokens, 1, size), "r1 and r2 are (1, S, 1, D)")
    signs = torch.ones(size, dtype=torch.float64)
    signs[: size // 2] = -1
    exact = input.double()
    return (exact * r1 + exact.roll(size // 2, -1) * signs * r2).to(input.dtype)


KERNELS = npu_rms_norm, npu_add_rms_norm, npu_swiglu, npu_rotary_mul


def _check(first: Tensor, *others: Tensor) -> None:
    require(first.dtype in (*arithmetic.HALF, torch.float32), f"it takes no {first.dtype}")
    require(all(x.dtype is first.dtype for x in others), "all tensors need one dtype")
    require(all(x.numel() for x in (first, *others)), "no tensor may be empty")


def _norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    _check(x)
    is_310p = device.current().chip.startswith("Ascend310P")
    require(not (is_310p and x.dtype is torch.bfloat16), "this chip has no bfloat16 norms")
    require(2 <= x.ndim <= 8, "the input has 2 to 8 axes")
    require(gamma.shape == x.shape[-1:], "the stand-in models gamma for the last axis only")
    exact = x.double()
    rstd = (exact.norm(dim=-1, keepdim=True) ** 2 / x.shape[-1] + epsilon) ** -0.5
    return (exact * rstd * gamma).to(x.dtype), rstd.float()

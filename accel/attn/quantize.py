"""Rows `[..., kv_heads, size]` to and from 8 bits, with one scale or one for each KV head."""

import torch

from accel.errors import InvalidInputError
from accel.utils.checks import check_is_tensor
from accel.utils.tensors import accumulator_dtype


def quantize(rows: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """`rows / scale`, rounded to nearest and saturating."""
    scaled = rows.to(accumulator_dtype(rows.dtype)) / scale.detach().reshape(-1, 1)
    if dtype.is_floating_point:  # a plain cast turns what is past the range into NaN
        return scaled.clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
    limits = torch.iinfo(dtype)
    return scaled.nan_to_num_(0).clamp_(limits.min, limits.max).round_().to(dtype)


def dequantize(stored: torch.Tensor, scale: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    rows = stored.to(accumulator_dtype(dtype)).mul_(scale.detach().reshape(-1, 1))
    if dtype is torch.float16:  # its largest values may have been rounded up, past its range
        rows.clamp_(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return rows.to(dtype)


def checked_scale(
    name: str, scale: torch.Tensor | None, kv_heads: int, device: torch.device
) -> torch.Tensor:
    """The caller's own tensor, so that a later change to it is seen; or a new 1."""
    if scale is None:
        with torch.inference_mode(False):  # or it could not be filled outside that mode
            return torch.ones((), dtype=torch.float32, device=device)
    check_is_tensor(name, scale, device)
    if scale.shape not in ((), (1,), (kv_heads,)):
        raise InvalidInputError(
            f"{name} is shaped {list(scale.shape)}; expected one number, or [kv_heads] = "
            f"[{kv_heads}]"
        )
    if scale.dtype is not torch.float32:
        raise InvalidInputError(f"{name} is {scale.dtype}; expected {torch.float32}")
    return scale

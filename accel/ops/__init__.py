"""Layer operators. Each tries the platform's providers in order, or the `providers` given.

None changes its inputs. All tensors of a call have one dtype and device.
"""

from collections.abc import Sequence

import torch

from accel.attn.spec import DTYPES
from accel.errors import InvalidInputError
from accel.ops.providers import serve
from accel.utils import checks, validate

__all__ = ["fused_add_rms_norm", "rms_norm", "rotary_embedding", "silu_and_mul"]

Providers = Sequence[str] | None
Pair = tuple[torch.Tensor, torch.Tensor]


def rms_norm(
    x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6, *, providers: Providers = None
) -> torch.Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight` over the last axis, with the mean in float32."""
    rows = _rows("x", x)
    out: torch.Tensor = serve("rms_norm", providers, rows, *_norm_terms(x, weight, eps))
    return out.reshape(x.shape)


def fused_add_rms_norm(
    x: torch.Tensor,
    residual: torch.Tensor,
    weight: torch.Tensor,
    eps: float = 1e-6,
    *,
    providers: Providers = None,
) -> Pair:
    """`rms_norm(x + residual, weight, eps)`, and `x + residual`."""
    rows = _rows("x", x)
    checks.check_tensor("residual", residual, x.shape, "..., size", x.dtype, x.device)
    terms = rows, residual.reshape(rows.shape), *_norm_terms(x, weight, eps)
    out, total = serve("fused_add_rms_norm", providers, *terms)
    return out.reshape(x.shape), total.reshape(x.shape)


def rotary_embedding(
    q: torch.Tensor,
    k: torch.Tensor,
    cos: torch.Tensor,
    sin: torch.Tensor,
    *,
    providers: Providers = None,
) -> Pair:
    """Rotates each head's first `width` columns, pairing column `i` with `i + width / 2`.

    Args:
        q, k: `[tokens, heads, size]`, each with its own count of heads.
        cos, sin: `[tokens, width]`, as transformers makes them: one value per column.
    """
    for name, tensor in (("q", q), ("k", k)):
        checks.check_axes(name, tensor, 3, "tokens, heads, size")
    checks.check_axes("cos", cos, 2, "tokens, width")
    _check_float("q", q)
    (tokens, _, size), width = q.shape, cos.shape[1]
    if width % 2 or not 0 < width <= size:
        raise InvalidInputError(f"cos is {width} wide; expected an even width from 2 to {size}")
    shape = (tokens, k.shape[1], size)
    checks.check_tensor("k", k, shape, "tokens, kv_heads, size", q.dtype, q.device)
    for name, tensor in (("cos", cos), ("sin", sin)):
        checks.check_tensor(name, tensor, (tokens, width), "tokens, width", q.dtype, q.device)
    rotated: Pair = serve("rotary_embedding", providers, q, k, cos, sin)
    return rotated


def silu_and_mul(x: torch.Tensor, *, providers: Providers = None) -> torch.Tensor:
    """SiLU of the first half of the last axis, times the second half."""
    rows = _rows("x", x)
    if x.shape[-1] % 2:
        raise InvalidInputError(f"x is {x.shape[-1]} wide; its two halves need an even width")
    out: torch.Tensor = serve("silu_and_mul", providers, rows)
    return out.reshape(*x.shape[:-1], x.shape[-1] // 2)


def _check_float(name: str, x: torch.Tensor) -> None:
    checks.check_is_tensor(name, x)
    if x.dtype not in DTYPES.values():
        raise InvalidInputError(f"{name} is {x.dtype}; expected one of {', '.join(DTYPES)}")


def _rows(name: str, x: torch.Tensor) -> torch.Tensor:
    _check_float(name, x)
    if not x.ndim or not x.shape[-1]:
        raise InvalidInputError(f"{name} is shaped {list(x.shape)}; expected [..., size]")
    return x.reshape(-1, x.shape[-1])


def _norm_terms(x: torch.Tensor, weight: torch.Tensor, eps: float) -> tuple[torch.Tensor, float]:
    checks.check_tensor("weight", weight, x.shape[-1:], "size", x.dtype, x.device)
    if (eps := validate.real("eps", eps)) < 0:
        raise InvalidInputError(f"eps must be 0 or more, got {eps}")
    return weight, eps

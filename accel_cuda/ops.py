"""The provider `triton`: each layer operator in one kernel."""

import logging
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch

from accel.attn.notice import compiling
from accel.errors import BuildError

BLOCK = 1024
MAX_NORM_SIZE, MAX_BLOCKS = 1 << 15, (1 << 16) - 1
Pair = tuple[torch.Tensor, torch.Tensor]
logger = logging.getLogger("accel")


@cache
def _kernels() -> Any:
    """`None` if Triton cannot run here."""
    try:
        with compiling("the layer operators"):
            from accel_cuda.kernels.triton import layers

            if torch.cuda.is_available():
                row = torch.zeros(2, device="cuda")
                layers.gate_rows[1, 1](row, row, 1, BLOCK)
        return layers
    except BuildError as error:
        logger.warning("accel uses plain torch for the layer operators: %s", error)
        return None


def _operator(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def guarded(x: torch.Tensor, *others: Any) -> Any:
        if x.dtype is torch.float64 or _kernels() is None:
            return None
        with torch.cuda.device(x.get_device()):
            return function(x, *others)

    return guarded


def _norm(x: torch.Tensor, residual: Any, weight: torch.Tensor, eps: float) -> Any:
    rows, size = x.shape
    if size > MAX_NORM_SIZE:
        return None
    out, width = x.new_empty(rows, size), 1 << (size - 1).bit_length()
    total = None if residual is None else torch.empty_like(out)
    inputs = x.contiguous(), residual, weight.contiguous()
    warps = min(max(width // 256, 1), 16)
    _kernels().norm_rows[(rows,)](*inputs, out, total, eps, size, width, num_warps=warps)
    return out if total is None else (out, total)


@_operator
def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor | None:
    return _norm(x, None, weight, eps)


@_operator
def fused_add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> Pair | None:
    return _norm(x, residual.contiguous(), weight, eps)


@_operator
def rotary_embedding(
    q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> Pair | None:
    (tokens, heads, size), kv_heads = q.shape, k.shape[1]
    if (blocks := -(-max(heads, kv_heads) * size // BLOCK)) > MAX_BLOCKS:
        return None
    # Slices of one projection's output are read in place.
    q, k = (x if x.stride()[1:] == (size, 1) else x.contiguous() for x in (q, k))
    outs = q.new_empty(q.shape), k.new_empty(k.shape)
    sizes = q.stride(0), k.stride(0), heads, kv_heads, size, cos.shape[1] // 2, BLOCK
    _kernels().rotate_heads[tokens, blocks](q, k, cos.contiguous(), sin.contiguous(), *outs, *sizes)
    return outs


@_operator
def silu_and_mul(x: torch.Tensor) -> torch.Tensor | None:
    rows, size = x.shape[0], x.shape[1] // 2
    if (blocks := -(-size // BLOCK)) > MAX_BLOCKS:
        return None
    out = x.new_empty(rows, size)
    _kernels().gate_rows[rows, blocks](x.contiguous(), out, size, BLOCK)
    return out

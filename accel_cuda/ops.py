"""The provider `triton`, with each layer operator in one kernel; and a linear layer for one row."""

import logging
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

import torch

from accel.plugin import BuildError, compiling

BLOCK = 1024
MAX_ROW_SIZE, MAX_BLOCKS = 1 << 15, (1 << 16) - 1
WEIGHTS_A_PROGRAM, WEIGHTS_A_WARP = 1 << 14, 1 << 11
Pair = tuple[torch.Tensor, torch.Tensor]
logger = logging.getLogger("accel")


@cache
def _kernels() -> Any:
    """`None` if Triton cannot run here."""
    try:
        with compiling("the layer operators"):
            from accel_cuda.kernels import layer_ops as layers

            if torch.cuda.is_available():
                row = torch.zeros(2, device="cuda")
                layers.gate_rows[1, 1](row, row, 1, BLOCK, False, enable_fp_fusion=True)
        return layers
    except BuildError as error:
        logger.warning("accel uses plain torch for the layer operators: %s", error)
        return None


@cache
def _options(device: torch.device) -> dict[str, bool]:
    """From Hopper on, a kernel can start while the one before it runs."""
    can = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0)
    return {"PDL": can, "launch_pdl": can, "enable_fp_fusion": True}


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
    if size > MAX_ROW_SIZE:
        return None
    out, width = x.new_empty(rows, size), 1 << (size - 1).bit_length()
    total = None if residual is None else torch.empty_like(out)
    inputs = x.contiguous(), residual, weight.contiguous()
    options = {"num_warps": min(max(width // 256, 1), 16), **_options(x.device)}
    _kernels().norm_rows[(rows,)](*inputs, out, total, eps, size, width, **options)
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
    inputs = q, k, cos.contiguous(), sin.contiguous()
    _kernels().rotate_heads[tokens, blocks](*inputs, *outs, *sizes, **_options(q.device))
    return outs


@_operator
def silu_and_mul(x: torch.Tensor) -> torch.Tensor | None:
    rows, size = x.shape[0], x.shape[1] // 2
    if (blocks := -(-size // BLOCK)) > MAX_BLOCKS:
        return None
    out = x.new_empty(rows, size)
    _kernels().gate_rows[rows, blocks](x.contiguous(), out, size, BLOCK, **_options(x.device))
    return out


def one_row_linear(x: torch.Tensor, weight: torch.Tensor, bias: Any, residual: Any) -> Any:
    """`None` unless `x` is one row. The weight must be a constant, as it is read early."""
    outputs, size = weight.shape
    shape = (*x.shape[:-1], outputs)
    if not x.numel() == x.shape[-1] == size <= MAX_ROW_SIZE or not weight.numel():
        return None
    tensors = [each for each in (x, weight, bias, residual) if each is not None]
    if any(each.dtype is not x.dtype or not each.is_contiguous() for each in tensors):
        return None
    if residual is not None and residual.shape != shape:
        return None
    return _multiply(x, weight, bias, residual, shape)


@_operator
def _multiply(x: torch.Tensor, weight: torch.Tensor, bias: Any, residual: Any, shape: Any) -> Any:
    (outputs, size), out = weight.shape, x.new_empty(shape)
    width = 1 << (size - 1).bit_length()
    rows = min(max(WEIGHTS_A_PROGRAM // width, 1), 16)
    options = {"num_warps": max(rows * width // WEIGHTS_A_WARP, 1), **_options(x.device)}
    multiply = _kernels().multiply_row[(-(-outputs // rows),)]
    multiply(x, weight, bias, residual, out, outputs, size, rows, width, **options)
    return out

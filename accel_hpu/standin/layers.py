"""FusedRMSNorm and the rotary embedding as documented. Each rounds once, at its end."""

from collections.abc import Callable
from enum import Enum
from typing import Any

import torch

from accel_hpu.standin.compiler import Compiler

Tensor = torch.Tensor


class RotaryPosEmbeddingMode(Enum):
    BLOCKWISE = 0
    PAIRWISE = 1


class Kernel:
    """One graph, whatever it does inside. It takes no keywords."""

    def __init__(self, name: str, compute: Callable[..., Tensor], compiler: Compiler) -> None:
        self._name, self._compute, self._compiler = name, compute, compiler

    def apply(self, *args: Any) -> Tensor:
        with torch._C.DisableTorchFunction():
            dtypes = {x.dtype for x in args if isinstance(x, Tensor)}
            _require(dtypes <= {torch.float32, torch.bfloat16}, "takes float32 or bfloat16")
            result = self._compute(*args)
        self._compiler.note(self._name, args)
        return result


def rms_norm(data_in: Tensor, gamma: Tensor, eps: float) -> Tensor:
    _require(data_in.ndim == 3, "needs an input of three axes")
    _require(gamma.shape == data_in.shape[2:], "needs one gamma for each column")
    exact = data_in.double()
    spread = (exact.norm(dim=-1, keepdim=True) ** 2 / len(gamma) + eps).sqrt()
    return (exact / spread * gamma).to(data_in.dtype)


def rotary(
    p: Tensor,
    cos: Tensor,
    sin: Tensor,
    position_ids: None = None,
    offset: int = 0,
    mode: RotaryPosEmbeddingMode = RotaryPosEmbeddingMode.BLOCKWISE,
) -> Tensor:
    _require(position_ids is None and not offset, "is offered here without positions or an offset")
    _require(mode is RotaryPosEmbeddingMode.BLOCKWISE, "is offered here for BLOCKWISE only")
    _require(p.ndim == 3 and p.shape[2] % 2 == 0, "needs [tokens, heads, an even size]")
    _require(cos.shape == sin.shape == (len(p), 1, p.shape[2]), "needs cos and sin at full width")
    exact, half = p.double(), p.shape[2] // 2
    partners = exact.roll(half, -1)
    partners[..., :half] *= -1
    is_wide = torch.float32 in (p.dtype, cos.dtype, sin.dtype)
    return (exact * cos + partners * sin).to(torch.float32 if is_wide else p.dtype)


def _require(is_kept: bool, rule: str) -> None:
    if not is_kept:
        raise RuntimeError(f"the kernel {rule}")

"""The provider `habana`: the norms and the rotary embedding on the bridge's fused kernels."""

from importlib import import_module

import torch

from accel_hpu.device.bridge import NAMESPACE

DTYPES = torch.bfloat16, torch.float32
Pair = tuple[torch.Tensor, torch.Tensor]


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor | None:
    if x.dtype not in DTYPES:
        return None
    kernel = import_module(f"{NAMESPACE}.torch.hpex.normalization").FusedRMSNorm
    return kernel.apply(x[None], weight, eps)[0]  # it needs three axes


def fused_add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> Pair | None:
    """The kernel takes no residual, so the sum is torch's."""
    out = rms_norm(total := x + residual, weight, eps)
    return None if out is None else (out, total)


def rotary_embedding(
    q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> Pair | None:
    if q.dtype not in DTYPES:
        return None
    kernels, width = import_module(f"{NAMESPACE}.torch.hpex.kernels"), cos.shape[1]
    terms = cos[:, None], sin[:, None], None, 0, kernels.RotaryPosEmbeddingMode.BLOCKWISE

    def rotated(x: torch.Tensor) -> torch.Tensor:
        turned = kernels.apply_rotary_pos_emb(x[..., :width], *terms)
        return torch.cat([turned, x[..., width:]], -1) if width < x.shape[2] else turned

    return rotated(q), rotated(k)

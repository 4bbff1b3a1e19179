"""The provider `ascend`: each layer operator on the vendor's own."""

import torch

from accel_npu.device.machine import FUSED_CHIPS, chip_family
from accel_npu.device.vendor import torch_npu

ROTARY_WIDTHS, ROTARY_HEADS = range(896), range(1000)
Pair = tuple[torch.Tensor, torch.Tensor]


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor | None:
    if not _is_taken(x):
        return None
    out, _ = torch_npu().npu_rms_norm(x.contiguous(), weight.contiguous(), eps)
    return out


def fused_add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float
) -> Pair | None:
    if not _is_taken(x):
        return None
    terms = (term.contiguous() for term in (x, residual, weight))
    out, _, total = torch_npu().npu_add_rms_norm(*terms, eps)
    return out, total


def rotary_embedding(
    q: torch.Tensor, k: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor
) -> Pair | None:
    width, heads = cos.shape[1], max(q.shape[1], k.shape[1])
    if not (_is_taken(q) and width in ROTARY_WIDTHS and heads in ROTARY_HEADS):
        return None
    # The tokens go on the sequence axis, as the batch axis is limited too.
    angles = [x[None, :, None].contiguous() for x in (cos, sin)]

    def rotated(x: torch.Tensor) -> torch.Tensor:
        turned = torch_npu().npu_rotary_mul(x[None, ..., :width].contiguous(), *angles)[0]
        return torch.cat([turned, x[..., width:]], -1) if width < x.shape[2] else turned

    return rotated(q), rotated(k)


def silu_and_mul(x: torch.Tensor) -> torch.Tensor | None:
    return torch_npu().npu_swiglu(x.contiguous()) if _is_taken(x) else None


def _is_taken(x: torch.Tensor) -> bool:
    """Other chips lack some of the operators or dtypes."""
    family = chip_family(torch_npu().npu.get_device_name(0))
    return x.dtype is not torch.float64 and any(family == chip.name for chip in FUSED_CHIPS)

"""One call of `npu_fusion_attention`."""

from typing import Any

import torch
import torch.nn.functional as F

from accel import AttentionSpec
from accel.plugin import Result
from accel_npu import masks
from accel_npu.device.vendor import torch_npu


def call_fusion(
    spec: AttentionSpec,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    needs_lse: bool,
    **options: Any,
) -> Result:
    """Tensors are `[batch, tokens, heads, size]`, or packed. The lse has the operator's order."""
    size = max(spec.head_size, spec.value_head_size)  # keys and values must have one shape
    q, k, v = (x if x.shape[-1] == size else F.pad(x, (0, size - x.shape[-1])) for x in (q, k, v))
    out, row_max, row_sum, *_ = torch_npu().npu_fusion_attention(
        q.contiguous(),
        k.contiguous(),
        v.contiguous(),
        head_num=spec.num_heads,
        input_layout="BSND" if q.ndim == 4 else "TND",
        **{"scale": spec.scale} | options,
    )
    lse = row_max[..., 0] + row_sum[..., 0].log() if needs_lse else None
    return out[..., : spec.value_head_size], lse


def window_options(spec: AttentionSpec, device: torch.device) -> dict[str, Any]:
    """For causality and windows. Without a mask, the operator would ignore the mode."""
    mode, left, right = masks.sparse_mode(spec)
    if not mode:
        return {}
    mask = masks.template(masks.Operator.FUSION, torch.bool, device)
    return {"atten_mask": mask, "sparse_mode": mode, "pre_tockens": left, "next_tockens": right}

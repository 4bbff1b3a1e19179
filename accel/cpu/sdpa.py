"""The portable backend on torch's fused CPU kernel."""

import torch
import torch.nn.functional as F

from accel.attn.portable import PortableBackend
from accel.attn.tensors import Result, accumulator_dtype


class CpuSdpaBackend(PortableBackend):
    gather_bytes = 4 << 20  # small enough to stay in the processor's cache

    def _can_fuse(self, mask: torch.Tensor | None) -> bool:
        widest = accumulator_dtype(self.spec.dtype)
        return mask is None or mask.dtype.itemsize <= widest.itemsize

    def _fused(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        bias: torch.Tensor | None,
        is_causal: bool,
        needs_lse: bool,
    ) -> Result:
        spec = self.spec
        batch, heads, queries, _ = q.shape
        # With one query, a group's heads become the rows of one product and read their keys once.
        folds = queries == 1 and spec.group_size > 1 and (bias is None or bias.shape[1] == 1)
        if folds:
            q = q.reshape(batch, spec.num_kv_heads, spec.group_size, -1)
        if bias is not None and bias.dtype is not q.dtype:
            bias = bias.to(accumulator_dtype(q.dtype))
        size = max(spec.head_size, spec.value_head_size)
        # Called directly, because the public function drops the log-sum-exp and may fall back to
        # a whole score matrix.
        out, lse = torch._scaled_dot_product_flash_attention_for_cpu(
            _rows_of(q, size),
            _rows_of(k, size),
            _rows_of(v, size),
            0.0,
            is_causal,
            attn_mask=bias,
            scale=spec.scale,
        )
        if size != spec.value_head_size:
            out = out[..., : spec.value_head_size]
        if folds:
            return out.reshape(batch, heads, 1, -1), lse.reshape(batch, heads, 1)
        return out, lse


def _rows_of(x: torch.Tensor, size: int) -> torch.Tensor:
    """The kernel takes one head size, and misreads rows that are strided or overlap."""
    if x.shape[-1] != size:
        x = F.pad(x, (0, size - x.shape[-1]))
    strides = x.stride()
    if strides[3] == 1 and min(strides[:3]) >= size:
        return x
    return x.clone(memory_format=torch.contiguous_format)

"""The one place that calls the vendor's fused attention kernel."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from accel import AttentionSpec, UnsupportedError
from accel.plugin import AttentionInputs, Bias, Result, attend_dense

PLANE_LIMIT = 2**31  # bytes: at this size a mask makes the kernel return NaN, with no error


class Partial(NamedTuple):
    """Attention over some keys. The other two fields are float32, with a last axis of 1."""

    out: torch.Tensor
    row_max: torch.Tensor
    row_sum: torch.Tensor  # of `exp(score - row_max)`


def can_fuse(spec: AttentionSpec) -> bool:
    return spec.softcap is None and spec.scale > 0


class TileKernel:
    """Attention of some queries over some keys: fused, or else in float32 arithmetic."""

    def __init__(self, spec: AttentionSpec, fused_sdpa: Callable[..., torch.Tensor]) -> None:
        self.spec, self.fused_sdpa = spec, fused_sdpa
        self._unfused_spec = AttentionSpec(  # the bias holds every rule on what is visible
            attn_type="encoder",
            layout="dense",
            num_heads=spec.num_heads,
            num_kv_heads=spec.num_kv_heads,
            head_size=spec.head_size,
            value_head_size=spec.value_head_size,
            dtype=spec.dtype,
            scale=spec.scale,
            softcap=spec.softcap,
            has_mask=True,
            return_lse=True,
        )

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: Bias, needs_lse: bool
    ) -> Result:
        """Tensors are `[batch, tokens, heads, size]`."""
        q, values = bias.prepare_queries(q), bias.values.to(q.dtype)
        if can_fuse(self.spec):
            out, lse = self._fused(q, k, v, _expanded(values, q, k), False, needs_lse)
        else:
            out, lse = attend_dense(self._unfused_spec, None, AttentionInputs(q, k, v, values))
        if not needs_lse or lse is None:
            return bias.correct_output(out), None
        return bias.correct_output(out), bias.correct_lse(lse)

    def attend_without_bias(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, is_causal: bool, needs_lse: bool
    ) -> Result:
        """Only if `can_fuse`. The kernel's causality starts at the top left."""
        return self._fused(q, k, v, None, is_causal, needs_lse)

    def _fused(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        bias: torch.Tensor | None,
        is_causal: bool,
        needs_lse: bool,
    ) -> Result:
        q, k, v, scale = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), self.spec.scale
        if not needs_lse:
            # The exact softmax: the vendor's "fast" one would be a hidden loss of precision.
            out = self.fused_sdpa(q, k, v, bias, 0.0, is_causal, scale, "None", True, None, "right")
            return out.transpose(1, 2), None
        kv_heads = k.shape[1]
        if is_grouped := 1 < kv_heads < q.shape[1]:  # the operator only broadcasts
            q, k, v = q.unflatten(1, (kv_heads, -1)), k[:, :, None], v[:, :, None]
            if bias is not None:
                bias = bias.unflatten(1, (min(kv_heads, bias.shape[1]), -1))
        part = fused_partial(q, k, v, bias, scale, is_causal)
        out, lse = part.out, (part.row_max + part.row_sum.log())[..., 0]
        if is_grouped:
            out, lse = out.flatten(1, 2), lse.flatten(1, 2)
        return out.transpose(1, 2), lse.transpose(1, 2)


def fused_partial(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    bias: torch.Tensor | None,
    scale: float,
    is_causal: bool = False,
) -> Partial:
    """The operator under FusedSDPA, on `[batch, heads, tokens, size]`. It has no gradient.

    Told that a backward pass follows, it also gives its softmax's maximum and reciprocal sum.
    """
    mode = "fp32" if q.dtype is torch.bfloat16 else "none"  # else the maximum has only 8 bits
    out, row_max, reciprocal, _ = torch.ops.hpu.sdpa_recomp_fwd(
        q, k, v, bias, 0.0, scale, is_causal, True, mode, None, "right"
    )
    return Partial(out, row_max.float(), reciprocal.float().reciprocal())


def _expanded(bias: torch.Tensor, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor:
    """The bias in one of the three shapes that the kernel takes."""
    _, heads, rows, _ = bias.shape
    bias = bias.expand(len(q), heads, rows if heads == 1 else q.shape[1], k.shape[1])
    if bias.shape[2] * bias.shape[3] * bias.element_size() >= PLANE_LIMIT:
        raise UnsupportedError(f"HPU_ATTN cannot mask {k.shape[1]} keys; TORCH_SDPA can")
    return bias

"""The SDPA fallback on torch's fused CPU kernel."""

import math
from functools import cached_property, partial

import torch
import torch.nn.functional as F

from accel.attn.backends.sdpa import SdpaBackend
from accel.attn.backends.sdpa.dense import CHUNK_ELEMENTS, SKIPPING_CHUNK_ROWS
from accel.attn.capabilities import Feature, needs_only
from accel.attn.descriptor import BatchDescriptor
from accel.attn.impl import AttentionImpl, DenseKernel
from accel.attn.inputs import AttentionInputs
from accel.attn.metadata import AttentionMetadata
from accel.attn.spec import DTYPES, Layout
from accel.cpu.decode import CpuPagedImpl
from accel.utils.tensors import Result, accumulator_dtype

# Called directly, because the public function drops the log-sum-exp and may fall back to a whole
# score matrix.
_flash = torch._scaled_dot_product_flash_attention_for_cpu
_ENDS = {
    dtype: torch.tensor([0, -math.inf], dtype=dtype, device="cpu").unbind()
    for dtype in DTYPES.values()
}
SMALL_MASK = 8192  # elements
# What the shortcuts here and in `decode` implement, or themselves hand on to the general path.
SHORTCUT_FEATURES = (
    *(Feature.WINDOW, Feature.TWO_SIDED_WINDOW, Feature.SOFTCAP, Feature.SINKS, Feature.LSE),
    *(Feature.MASK, Feature.GRADIENTS, Feature.LSE_GRADIENTS, Feature.OTHER_VALUE_SIZE),
    Feature.NONPOSITIVE_SCALE,
)


class CpuSdpaBackend(SdpaBackend):
    capabilities = SdpaBackend.capabilities
    gather_bytes = 4 << 20  # small enough to stay in the processor's cache

    @cached_property
    def _has_shortcuts(self) -> bool:
        return needs_only(self.spec, SHORTCUT_FEATURES)

    def build_dense(self, descriptor: BatchDescriptor) -> DenseKernel:
        if not self._has_shortcuts:
            return self.attend_dense
        spec, queries, keys = self.spec, descriptor.max_query_len, descriptor.max_kv_len
        has_window = spec.window is not None and spec.window < max(queries, keys)
        if has_window or spec.softcap or spec.scale <= 0 or spec.return_lse:
            return self.attend_dense
        return partial(self._attend_at_once, spec.is_causal and queries > 1, queries, keys)

    def build_varlen(self, metadata: AttentionMetadata) -> AttentionImpl:
        if self.spec.layout is Layout.PAGED and self._has_shortcuts:
            return CpuPagedImpl(metadata, self.attend_dense, self.gather_bytes)
        return super().build_varlen(metadata)

    def _attend_at_once(
        self, is_causal: bool, queries: int, keys: int, inputs: AttentionInputs
    ) -> Result:
        """The usual call, with little but the kernel, which gives zeros for a wholly masked row."""
        bias, mask = None, inputs.mask
        if inputs.sinks is not None:
            return self.attend_dense(inputs)
        if mask is not None or (is_causal and queries != keys):
            bias = self._whole_bias(is_causal, queries, keys, mask)
            if bias is None:
                return self.attend_dense(inputs)
        q, k, v = inputs.q.transpose(1, 2), inputs.k.transpose(1, 2), inputs.v.transpose(1, 2)
        out, _ = self.fused_kernel(q, k, v, bias, is_causal and bias is None, False)
        return out.transpose(1, 2), None

    def _whole_bias(
        self, is_causal: bool, queries: int, keys: int, mask: torch.Tensor | None
    ) -> torch.Tensor | None:
        """The mask and causality as one bias, or `None` if chunks of queries would do better."""
        dtype = self.spec.dtype
        if is_causal and queries > SKIPPING_CHUNK_ROWS:
            return None
        if mask is not None:
            # The backward pass needs each row of a float mask shifted to near zero.
            if not self.can_fuse(mask) or (self.spec.requires_grad and mask.is_floating_point()):
                return None
            if mask.dtype is dtype and mask.is_contiguous() and not is_causal:
                return mask
        batch, heads, rows, _ = (1, 1, 1, 1) if mask is None else mask.shape
        if batch * heads * (queries if is_causal else rows) * keys > CHUNK_ELEMENTS:
            return None
        if not is_causal:
            assert mask is not None
            return mask if mask.is_floating_point() else _as_bias(mask, dtype)
        future = torch.full((1, 1, queries, keys), -math.inf, dtype=dtype, device=self.device)
        future.triu_(keys - queries + 1)
        if mask is None:
            return future
        return future + (mask if mask.is_floating_point() else _as_bias(mask, dtype))

    def can_fuse(self, mask: torch.Tensor | None) -> bool:
        widest = accumulator_dtype(self.spec.dtype)
        return mask is None or mask.dtype.itemsize <= widest.itemsize

    def fused_kernel(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        bias: torch.Tensor | None,
        is_causal: bool,
        needs_lse: bool,
    ) -> Result:
        spec = self.spec
        batch, heads, queries, size = q.shape
        rows = queries
        if queries == 1:
            if heads != spec.num_kv_heads and (bias is None or bias.shape[1] == 1):
                # A group's heads become the rows of one product, and read their keys once.
                rows = spec.group_size
                q = q.reshape(batch, -1, rows, size)
            elif q.dtype is torch.bfloat16:  # torch multiplies two rows faster than one
                q = q.expand(batch, heads, 2, size).contiguous()
        if bias is not None and bias.dtype is not q.dtype:
            bias = bias.to(accumulator_dtype(q.dtype))
        if spec.latent:  # it is as wide as the kernel needs, and starts with the value
            v = k
        elif size != spec.value_head_size:  # the kernel takes one head size
            size = max(size, spec.value_head_size)
            q, k, v = (
                x if x.shape[3] == size else F.pad(x, (0, size - x.shape[3])) for x in (q, k, v)
            )
        q, k, v = _rows_of(q, size), _rows_of(k, size), _rows_of(v, size)
        out, lse = _flash(q, k, v, 0.0, is_causal, attn_mask=bias, scale=spec.scale)
        if size != spec.value_head_size:
            out = out[..., : spec.value_head_size]
        if rows != queries:
            return out.reshape(batch, heads, 1, -1), lse.reshape(
                batch, heads, 1
            ) if needs_lse else None
        if queries == 1 and q.dtype is torch.bfloat16:
            return out[:, :, :1], lse[:, :, :1] if needs_lse else None
        return out, lse


def _as_bias(mask: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """0 where the mask is true, else `-inf`."""
    if mask.numel() < SMALL_MASK:
        seen, hidden = _ENDS[dtype]
        return torch.where(mask, seen, hidden)
    # 1 - 1 / mask: more steps than `torch.where`, but they are vectorised and it is not.
    return torch.rsub(mask.view(torch.uint8).to(dtype).reciprocal_(), 1)


def _rows_of(x: torch.Tensor, size: int) -> torch.Tensor:
    """The kernel misreads rows that are strided or overlap."""
    a, b, c, last = x.stride()
    if last == 1 and a >= size and b >= size and c >= size:
        return x
    return x.clone(memory_format=torch.contiguous_format)

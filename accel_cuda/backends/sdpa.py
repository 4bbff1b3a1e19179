"""`TORCH_SDPA`: the fallback, on torch's flash and memory-efficient kernels."""

import dataclasses
from functools import partial

import torch
import torch.nn.functional as F

from accel import AttentionSpec
from accel.plugin import (
    HALF_DTYPES,
    AttentionImpl,
    AttentionInputs,
    AttentionMetadata,
    BatchDescriptor,
    Capabilities,
    DenseKernel,
    Feature,
    Ints,
    Layout,
    Machine,
    MaskKind,
    Result,
    SdpaBackend,
    Segments,
    Uncapturable,
    Visibility,
    aligned,
    capture_refusal,
    indptr,
    unsupported_reasons,
    wants_grad,
)
from accel_cuda.backends.varlen import MAX_GRID, CudaVarlenBackend

HEAD_STEP = 8
BIAS_STEP = 16
MAX_BACKWARD_HEAD_SIZE = 192  # smaller cards have no backward pass past it


class CudaSdpaBackend(SdpaBackend):
    """The operators are called directly: the public function drops the log-sum-exp, aligns
    causal masks at the start, and may fall back to a whole score matrix."""

    capabilities = SdpaBackend.capabilities
    gather_bytes = 256 << 20

    def __init__(self, spec: AttentionSpec, device: torch.device, machine: Machine) -> None:
        super().__init__(spec, device, machine)
        self._has_bfloat16 = (machine.capability or (0, 0)) >= (8, 0)
        if spec.layout is Layout.DENSE:  # a call may still come without a mask
            spec = dataclasses.replace(spec, has_mask=False)
        self._flash = _Flash(spec, device, machine) if _Flash.fits(spec, machine) else None

    def build_dense(self, descriptor: BatchDescriptor) -> DenseKernel:
        is_plain = descriptor.mask is MaskKind.NONE and descriptor.sequences <= MAX_GRID
        queries, keys = descriptor.max_query_len, descriptor.max_kv_len
        if self._flash and is_plain and not forgets_window(self.spec, queries, keys):
            return self._flash.build_dense(descriptor)
        return super().build_dense(descriptor)

    def build_varlen(self, metadata: AttentionMetadata) -> AttentionImpl:
        if self._flash and metadata.descriptor.sequences <= MAX_GRID:
            return self._flash.build_varlen(metadata)
        impl = super().build_varlen(metadata)
        if metadata.capacity is None:
            return impl
        return Uncapturable(
            impl, torch.cuda.is_current_stream_capturing, capture_refusal(self.name)
        )

    def can_fuse(self, mask: torch.Tensor | None) -> bool:
        return torch.float64 not in (self.spec.dtype, None if mask is None else mask.dtype)

    def fused_kernel(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        bias: torch.Tensor | None,
        is_causal: bool,
        needs_lse: bool,
    ) -> Result:
        if len(q) <= MAX_GRID and q.shape[1] <= MAX_GRID:
            return self._launch(q, k, v, bias, is_causal, needs_lse)
        axis = 0 if len(q) > MAX_GRID else 1
        if k.shape[axis] < q.shape[axis]:  # a cut may fall inside a group of heads
            k, v = (x.repeat_interleave(self.spec.group_size, 1) for x in (k, v))
        outs, lses = [], []
        for first in range(0, q.shape[axis], MAX_GRID):
            part = (*[slice(None)] * axis, slice(first, first + MAX_GRID))
            own_bias = bias[part] if bias is not None and bias.shape[axis] > 1 else bias
            out, lse = self.fused_kernel(q[part], k[part], v[part], own_bias, is_causal, needs_lse)
            outs.append(out)
            lses += [] if lse is None else [lse]
        return torch.cat(outs, axis), torch.cat(lses, axis) if lses else None

    def _launch(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        bias: torch.Tensor | None,
        is_causal: bool,
        needs_lse: bool,
    ) -> Result:
        spec, rows, group = self.spec, q.shape[:3], q.shape[1] // k.shape[1]
        # The kernel wants a KV head per query head. One query's group can be the rows instead.
        if rows[2] == 1 and (bias is None or bias.shape[1] == 1):
            q = q.reshape(len(q), k.shape[1], group, -1)
        elif group > 1:
            k, v = (x.repeat_interleave(group, 1) for x in (k, v))
        dtype = spec.dtype if bias is None else torch.promote_types(spec.dtype, bias.dtype)
        if dtype is torch.bfloat16 and not self._has_bfloat16:
            dtype = torch.float32
        q, k, v = (_padded_heads(x.to(dtype)) for x in (q, k, v))
        if bias is not None:
            bias = _padded_rows(bias, dtype).expand(*q.shape[:3], -1)
        out, lse, *_ = torch.ops.aten._scaled_dot_product_efficient_attention.default(
            q, k, v, bias, needs_lse or wants_grad(q, k, v), 0.0, is_causal, scale=spec.scale
        )
        out = out[..., : spec.value_head_size].to(spec.dtype).reshape(*rows, -1)
        return out, lse[..., : q.shape[2]].reshape(rows) if needs_lse else None


class _Flash(CudaVarlenBackend):
    """torch's copy of FlashAttention 2."""

    name = CudaSdpaBackend.name
    capabilities = Capabilities(
        capabilities=("8.0+",),
        layouts=(Layout.DENSE, Layout.PACKED),
        dtypes=HALF_DTYPES,
        head_sizes=range(HEAD_STEP, 257, HEAD_STEP),
        max_heads=MAX_GRID,
        features=(
            Feature.WINDOW,
            Feature.TWO_SIDED_WINDOW,
            Feature.SINKS,
            Feature.LSE,
            Feature.GRADIENTS,
        ),
    )

    @classmethod
    def fits(cls, spec: AttentionSpec, machine: Machine) -> bool:
        return (
            torch.backends.cuda.is_flash_attention_available()
            and not unsupported_reasons(cls.capabilities, machine, spec)
            and not (spec.requires_grad and spec.head_size > MAX_BACKWARD_HEAD_SIZE)
        )

    def varlen_kernel(self, segments: Segments, page_ids: Ints | None) -> DenseKernel:
        starts = (self.int32(indptr(lens)) for lens in (segments.query_lens, segments.kv_lens))
        return self._kernel(*starts, *length_bounds(segments, least_queries=2))

    def dense_kernel(self, queries: int, keys: int) -> DenseKernel:
        return self._kernel(None, None, queries, keys)

    def _kernel(self, *lengths: object) -> DenseKernel:
        spec, needs_lse = self.spec, self.needs_lse
        forward = partial(torch.ops.aten._flash_attention_forward.default, scale=spec.scale)
        if spec.window is not None:
            left, right = Visibility.of(spec).window_size()
            forward = partial(forward, window_size_left=left, window_size_right=right)

        def kernel(x: AttentionInputs) -> Result:
            out, lse, *_ = forward(x.q, x.k, x.v, *lengths, 0.0, spec.is_causal, False)
            return out, lse.mT if needs_lse else None

        return kernel


def forgets_window(spec: AttentionSpec, queries: int, keys: int) -> bool:
    """FlashAttention 2 drops a window as long as the keys, though more queries still need it."""
    return not spec.is_causal and keys <= Visibility.of(spec).window_right < queries - 1


def length_bounds(segments: Segments, least_queries: int) -> tuple[int, int]:
    """FlashAttention 2's `max_seqlen_q` and `max_seqlen_k`.

    Told of one query, it regroups the heads and leaves the lse in that order. The second bound
    is never under the first; see `forgets_window`.
    """
    queries = max(int(segments.query_lens.max()), least_queries)
    return queries, max(int(segments.kv_lens.max()), queries)


def _padded_heads(x: torch.Tensor) -> torch.Tensor:
    missing = -x.shape[-1] % HEAD_STEP
    return aligned(F.pad(x, (0, missing)) if missing else x)


def _padded_rows(bias: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    *outer, keys = bias.shape
    padded = bias.new_zeros(*outer, keys + -keys % BIAS_STEP, dtype=dtype)
    return padded[..., :keys].copy_(bias)

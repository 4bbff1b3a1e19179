"""`TORCH_SDPA`: the portable backend on torch's flash and memory-efficient kernels."""

from functools import partial

import torch
import torch.nn.functional as F
from accel.attn.kernel import DenseCall, Launch
from accel.attn.limits import HALF_DTYPES
from accel.attn.portable import PortableBackend
from accel.attn.shape import MaskKind, Shape
from accel.attn.step import Step
from accel.attn.tensors import Result, aligned, wants_grad

from accel.attn.spec import AttentionSpec, Layout
from accel.attn.tables import offsets
from accel.machine import Machine
from accel_cuda.adapter.capture import guarded
from accel_cuda.adapter.launch import Kernel
from accel_cuda.adapter.sequences import Sequences, int32, window_reach
from accel_cuda.adapter.varlen import MAX_GRID, VarlenBackend

HEAD_STEP = 8
BIAS_STEP = 16


class CudaSdpaBackend(PortableBackend):
    """The operators are called directly: the public function drops the log-sum-exp, aligns
    causal masks at the start, and may fall back to a whole score matrix."""

    gather_bytes = 256 << 20

    def __init__(self, spec: AttentionSpec, device: torch.device, machine: Machine) -> None:
        super().__init__(spec, device, machine)
        self._has_bfloat16 = (machine.capability or (0, 0)) >= (8, 0)
        fits = self._has_bfloat16 and _Flash.fits(spec)
        self._flash = _Flash(spec, device, machine) if fits else None

    def _bind(self, shape: Shape) -> DenseCall:
        return self._flash_call(shape) or self._attend

    def _prepare(self, step: Step) -> Launch:
        if self._flash and self.spec.layout is Layout.PACKED and step.shape.sequences <= MAX_GRID:
            return self._flash._prepare(step)
        return guarded(self.name, super()._prepare(step))

    def _flash_call(self, shape: Shape) -> DenseCall | None:
        if self._flash is None or shape.mask is not MaskKind.NONE or shape.sequences > MAX_GRID:
            return None
        if forgets_window(self.spec, shape.max_query_len, shape.max_kv_len):
            return None
        return self._flash._bind(shape)

    def _can_fuse(self, mask: torch.Tensor | None) -> bool:
        return torch.float64 not in (self.spec.dtype, None if mask is None else mask.dtype)

    def _fused(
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
            out, lse = self._fused(q[part], k[part], v[part], own_bias, is_causal, needs_lse)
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
        # The kernel wants a key head per query head. One query's group can be the rows instead.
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


class _Flash(VarlenBackend):
    """torch's copy of FlashAttention 2."""

    name = CudaSdpaBackend.name

    @staticmethod
    def fits(spec: AttentionSpec) -> bool:
        largest = 192 if spec.requires_grad else 256  # smaller cards have no backward past that
        return (
            torch.backends.cuda.is_flash_attention_available()
            and spec.dtype in HALF_DTYPES
            and spec.head_size == spec.value_head_size in range(HEAD_STEP, largest + 1, HEAD_STEP)
            and spec.num_heads <= MAX_GRID
            and spec.softcap is None
            and spec.scale > 0
            and not (spec.requires_grad and (spec.has_sinks or spec.return_lse))
        )

    def _kernel(self, sequences: Sequences) -> Kernel:
        starts = (int32(offsets(lens), self.device) for lens in sequences[:2])
        return partial(self._call, (*starts, *length_bounds(sequences, least_queries=2)))

    def _dense_kernel(self, batch: int, queries: int, keys: int) -> Kernel:
        return partial(self._call, (None, None, queries, keys))

    def _call(
        self,
        lengths: tuple[object, ...],
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        out: torch.Tensor | None,
    ) -> Result:
        spec = self.spec
        reach = None if spec.window is None else window_reach(spec)
        result, lse, *_ = torch.ops.aten._flash_attention_forward.default(
            *(q, k, v, *lengths, 0.0, spec.is_causal, False),
            scale=spec.scale,
            window_size_left=reach,
            window_size_right=0 if spec.is_causal and reach is not None else reach,
        )
        return result, lse.mT if self._needs_lse else None


def forgets_window(spec: AttentionSpec, queries: int, keys: int) -> bool:
    """FlashAttention 2 drops a window as long as the keys, though more queries still need it."""
    return not spec.is_causal and keys <= window_reach(spec) < queries - 1


def length_bounds(sequences: Sequences, least_queries: int) -> tuple[int, int]:
    """FlashAttention 2's `max_seqlen_q` and `max_seqlen_k`.

    Told of one query, it regroups the heads and leaves the lse in that order. The second bound
    is never under the first; see `forgets_window`.
    """
    queries = max(int(sequences.query_lens.max()), least_queries)
    return queries, max(int(sequences.kv_lens.max()), queries)


def _padded_heads(x: torch.Tensor) -> torch.Tensor:
    missing = -x.shape[-1] % HEAD_STEP
    return aligned(F.pad(x, (0, missing)) if missing else x)


def _padded_rows(bias: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    *outer, keys = bias.shape
    padded = bias.new_zeros(*outer, keys + -keys % BIAS_STEP, dtype=dtype)
    return padded[..., :keys].copy_(bias)

"""`CUDNN_ATTN`: dense attention on the cuDNN that comes with torch."""

import dataclasses

import torch

from accel.plugin import (
    HALF_DTYPES,
    BatchDescriptor,
    BuildError,
    Capabilities,
    DenseKernel,
    Feature,
    Layout,
    Result,
    aligned,
    one_line,
    wants_grad,
)
from accel_cuda.backends.sdpa import CudaSdpaBackend
from accel_cuda.backends.support import MultiArchBackend, on_cards

USUAL_HEAD_SIZE = 128  # the largest that every card and version takes
KEY_TILE = 128
LEAST_BIAS = torch.finfo(torch.float16).min
BLACKWELL_SINCE = "9.5"
WRONG_DECODE_MAJORS = (10, 11)  # one query gives wrong results there; newer torch raises instead

NARROW = Capabilities(
    packages=("cudnn",),
    layouts=(Layout.DENSE,),
    dtypes=HALF_DTYPES,
    head_sizes=range(8, USUAL_HEAD_SIZE + 1, 8),
    features=(
        Feature.WINDOW,
        Feature.TWO_SIDED_WINDOW,
        Feature.SINKS,
        Feature.LSE,
        Feature.MASK,
        Feature.GENERAL_MASK,
        Feature.GRADIENTS,
        Feature.OTHER_VALUE_SIZE,
    ),
)
WIDE = dataclasses.replace(NARROW, head_sizes=range(8, 257, 8))


class CudnnBackend(MultiArchBackend, CudaSdpaBackend):
    """cuDNN builds a kernel for each new shape, so it suits shapes that come again."""

    name = "CUDNN_ATTN"
    support = (
        on_cards(WIDE, "9.0", since="9.10"),
        on_cards(WIDE, "10.x", since="9.23"),
        on_cards(NARROW, "8.x", "9.x", since="9.0"),
        on_cards(NARROW, "10.0+", since=BLACKWELL_SINCE),
    )

    def build_dense(self, descriptor: BatchDescriptor) -> DenseKernel:
        return self.attend_dense

    def _launch(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        bias: torch.Tensor | None,
        is_causal: bool,
        needs_lse: bool,
    ) -> Result:
        if self._is_gap(q, k, v, bias):
            return super()._launch(q, k, v, bias, is_causal, needs_lse)
        if bias is not None:
            # A tile of -inf can give NaN. Each row has an entry near 0, so a floor hides as well.
            bias = bias.clamp(min=LEAST_BIAS).contiguous()
        q, k, v = aligned(q), aligned(k), aligned(v)
        try:
            with torch.cuda.device_of(q):
                out, lse, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention.default(
                    *(q, k, v, bias, needs_lse or wants_grad(q, k, v), 0.0, is_causal),
                    scale=self.spec.scale,
                )
        except (torch.OutOfMemoryError, torch.AcceleratorError):
            raise
        except RuntimeError as error:  # any call may build, so no trial could vouch for it
            what = f"{self.name} for {self.spec}"
            raise BuildError(f"cannot build {what}: {one_line(error)}") from error
        return out, lse.reshape(q.shape[:3]) if needs_lse else None

    def _is_gap(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, bias: torch.Tensor | None
    ) -> bool:
        """Calls that cuDNN refuses or gets wrong. torch's memory-efficient kernel fills in."""
        queries, keys = q.shape[2], k.shape[2]
        if keys == 1 or (bias is not None and bias.dtype is not q.dtype):
            return True
        if queries == 1 and (self.machine.capability or (0, 0))[0] in WRONG_DECODE_MAJORS:
            return True
        # The backward pass scores the padding of the last tile of keys as 0, which can overflow.
        return wants_grad(q, k, v) and (
            queries == 1 or max(q.shape[3], v.shape[3]) > USUAL_HEAD_SIZE or keys % KEY_TILE > 0
        )

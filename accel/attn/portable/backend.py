from functools import partial

import torch

from accel.attn.backend import AttentionBackend
from accel.attn.kernel import DenseCall, Launch
from accel.attn.portable.dense import attend_dense
from accel.attn.portable.ragged import PackedLaunch, PagedLaunch
from accel.attn.shape import Shape
from accel.attn.spec import Layout
from accel.attn.step import Step
from accel.attn.tensors import Result


class PortableBackend(AttentionBackend):
    """Plain arithmetic on any device. A platform's subclass adds its fused kernel."""

    name = "TORCH_SDPA"
    gather_bytes = 64 << 20  # how much of a cache to gather for one kernel call

    def _fused(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        bias: torch.Tensor | None,
        is_causal: bool,
        needs_lse: bool,
    ) -> Result:
        """See `FusedKernel`."""
        raise NotImplementedError

    def _can_fuse(self, mask: torch.Tensor | None) -> bool:
        return False

    def _attend(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor | None,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None = None,
        kv_lens: torch.Tensor | None = None,
    ) -> Result:
        fused = self._fused if self._can_fuse(mask) else None
        attend = partial(attend_dense, self.spec, fused, q, k, v, mask, sinks, kv_lens)
        if not torch.is_autocast_enabled(q.device.type):
            return attend()
        with torch.autocast(q.device.type, enabled=False):  # it would be a hidden downcast
            return attend()

    def _bind(self, shape: Shape) -> DenseCall:
        return self._attend

    def _prepare(self, step: Step) -> Launch:
        if self.spec.layout is Layout.PACKED:
            return PackedLaunch(step, self._attend)
        return PagedLaunch(step, self._attend, self.gather_bytes)

import torch

from accel.attn.backend import AttentionBackend
from accel.attn.backends.sdpa.dense import attend_dense
from accel.attn.backends.sdpa.placed import Placement
from accel.attn.backends.sdpa.varlen import PackedImpl, PagedImpl
from accel.attn.capabilities import Capabilities, Feature
from accel.attn.descriptor import BatchDescriptor
from accel.attn.impl import AttentionImpl, DenseKernel
from accel.attn.inputs import AttentionInputs
from accel.attn.metadata import AttentionMetadata
from accel.attn.spec import Layout
from accel.utils.tensors import Result


class SdpaBackend(AttentionBackend):
    """Plain arithmetic on any device. A platform's subclass adds its fused kernel.

    A subclass that keeps these capabilities gains each later feature. So it guards any path of its
    own with `needs_only(spec, what_that_path_implements)`.
    """

    name = "TORCH_SDPA"
    capabilities = Capabilities(features=tuple(Feature))  # the fallback must serve every spec
    gather_bytes = 64 << 20  # how much of a cache to gather for one kernel call

    def fused_kernel(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        bias: torch.Tensor | None,
        is_causal: bool,
        needs_lse: bool,
    ) -> Result:
        """See `FusedKernel`. Every feature reaches it as a bias, or does not reach it at all."""
        raise NotImplementedError

    def can_fuse(self, mask: torch.Tensor | None) -> bool:
        return False

    def attend_dense(
        self,
        inputs: AttentionInputs,
        kv_lens: torch.Tensor | None = None,
        placement: Placement | None = None,
    ) -> Result:
        """Serves dense calls, and each group of like sequences in a packed or paged one."""
        slopes = inputs.alibi_slopes  # they make a float mask
        can_fuse = self.can_fuse(inputs.mask) and (slopes is None or self.can_fuse(slopes))
        fused = self.fused_kernel if can_fuse else None
        return attend_dense(self.spec, fused, inputs, kv_lens, placement)

    def build_dense(self, descriptor: BatchDescriptor) -> DenseKernel:
        return self.attend_dense

    def build_varlen(self, metadata: AttentionMetadata) -> AttentionImpl:
        if self.spec.layout is Layout.PACKED:
            return PackedImpl(metadata, self.attend_dense)
        return PagedImpl(metadata, self.attend_dense, self.gather_bytes)

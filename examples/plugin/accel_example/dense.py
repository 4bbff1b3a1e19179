"""A backend for dense calls."""

import torch

from accel import AttentionBackend, AttentionType
from accel.plugin import (
    AttentionInputs,
    BatchDescriptor,
    Capabilities,
    DenseKernel,
    Feature,
    Layout,
    Result,
)


class ExampleBackend(AttentionBackend):
    """What it does not declare goes to the next backend, and `accel explain` says why."""

    name = "EXAMPLE_ATTN"
    capabilities = Capabilities(
        layouts=(Layout.DENSE,),
        attn_types=(AttentionType.ENCODER, AttentionType.ENCODER_DECODER),
        dtypes=(torch.float32,),
        features=(Feature.LSE, Feature.GRADIENTS, Feature.OTHER_VALUE_SIZE),
    )

    def build_dense(self, descriptor: BatchDescriptor) -> DenseKernel:
        return self._kernel

    def _kernel(self, inputs: AttentionInputs) -> Result:
        k, v = (x.repeat_interleave(self.spec.group_size, 2) for x in (inputs.k, inputs.v))
        scores = torch.einsum("bihd,bjhd->bihj", inputs.q, k) * self.spec.scale
        return torch.einsum("bihj,bjhd->bihd", scores.softmax(-1), v), scores.logsumexp(-1)

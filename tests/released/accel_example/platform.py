"""A made-up device that shares the host's memory, and has one kernel of its own."""

from collections.abc import Sequence

import torch

from accel import AttentionBackend, AttentionSpec, AttentionType
from accel.attn.kernel import DenseCall
from accel.attn.limits import Feature, Limits
from accel.attn.portable import PortableBackend
from accel.attn.reference import ReferenceBackend
from accel.attn.shape import Shape
from accel.attn.spec import Layout
from accel.attn.tensors import Result
from accel.cpu.platform import CpuPlatform
from accel.machine import Machine


class ExampleBackend(AttentionBackend):
    """What its limits rule out goes to the next backend, and `accel explain` says why."""

    name = "EXAMPLE_ATTN"
    limits = Limits(
        layouts=(Layout.DENSE,),
        attn_types=(AttentionType.ENCODER, AttentionType.ENCODER_DECODER),
        dtypes=(torch.float32,),
        lacks=(Feature.WINDOW, Feature.SOFTCAP, Feature.MASK, Feature.SINKS),
    )

    def _bind(self, shape: Shape) -> DenseCall:
        return self._attend

    def _attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *unused: object) -> Result:
        k, v = (x.repeat_interleave(self.spec.group_size, 2) for x in (k, v))
        scores = torch.einsum("bihd,bjhd->bihj", q, k) * self.spec.scale
        return torch.einsum("bihj,bjhd->bihd", scores.softmax(-1), v), scores.logsumexp(-1)


class ExamplePlatform(CpuPlatform):
    """A real one derives from `accel.OmniPlatform`, and answers its device queries itself."""

    name = "example"

    @classmethod
    def attention_order(
        cls, machine: Machine, spec: AttentionSpec | None = None, shape: Shape | None = None
    ) -> Sequence[type[AttentionBackend]]:
        return ExampleBackend, PortableBackend, ReferenceBackend

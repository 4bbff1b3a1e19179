"""A made-up device that shares the host's memory, and has kernels of its own."""

from collections.abc import Sequence

from accel import AttentionSpec
from accel.plugin import (
    BackendClass,
    BatchDescriptor,
    CpuPlatform,
    Machine,
    ReferenceBackend,
    SdpaBackend,
)
from accel_example.dense import ExampleBackend
from accel_example.paged import ExamplePagedBackend


class ExamplePlatform(CpuPlatform):
    """A real one derives from `accel.OmniPlatform`, and answers its device queries itself."""

    name = "example"

    @classmethod
    def attention_order(
        cls,
        machine: Machine,
        spec: AttentionSpec | None = None,
        shape: BatchDescriptor | None = None,
    ) -> Sequence[BackendClass]:
        return ExampleBackend, ExamplePagedBackend, SdpaBackend, ReferenceBackend

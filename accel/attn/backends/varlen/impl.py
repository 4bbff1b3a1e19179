"""Running a vendor's kernel on just the rows that it has an answer for."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable, Iterable

import torch

from accel.attn.backend import AttentionBackend
from accel.attn.backends.varlen.segments import Segments
from accel.attn.batch import Batch
from accel.attn.descriptor import BatchDescriptor
from accel.attn.impl import AttentionImpl, DenseKernel
from accel.attn.inputs import AttentionInputs
from accel.attn.metadata import AttentionMetadata
from accel.attn.results import empty_result
from accel.attn.spec import AttentionSpec, Layout
from accel.utils.tensors import Result

Kernel = Callable[[AttentionInputs], Result]


class VarlenImpl(AttentionImpl):
    """Rows that no kernel covers, padding among them, get the result of seeing no key."""

    @abstractmethod
    def kernels(self) -> Iterable[tuple[Segments, Kernel]]:
        """The host work: for each group of segments, a kernel that is given their queries alone."""

    def update(self, metadata: AttentionMetadata) -> None:
        super().update(metadata)
        self._calls = [
            (group.query_rows(metadata.device), int(group.query_lens.sum()), kernel)
            for group, kernel in self.kernels()
        ]

    def forward(self, inputs: AttentionInputs) -> Result:
        whole = None
        for rows, count, kernel in self._calls:
            if count == len(inputs.q):
                return kernel(inputs)
            out, lse = whole = whole or empty_result(self.metadata.spec, inputs.q, inputs.sinks)
            out[rows], part_lse = kernel(inputs.rows(rows))
            if part_lse is not None and lse is not None:
                lse[rows] = part_lse
        return whole or empty_result(self.metadata.spec, inputs.q, inputs.sinks)


def dense_as_packed(
    backend: AttentionBackend,
    descriptor: BatchDescriptor,
    build: Callable[[AttentionMetadata], AttentionImpl],
) -> DenseKernel:
    """A dense batch without a mask is a packed one of equal lengths."""
    count, queries, keys = descriptor.sequences, descriptor.max_query_len, descriptor.max_kv_len
    packed = dataclasses.replace(
        backend.spec, layout=Layout.PACKED, has_mask=False, requires_grad=False
    )
    batch = Batch(query_lens=[queries] * count, kv_lens=[keys] * count)
    impl = build(
        AttentionMetadata(
            packed,
            batch,
            block_size=backend.block_size,
            device=backend.device,
            device_is_host=False,
        )
    )

    def kernel(inputs: AttentionInputs) -> Result:
        q, k, v = (x.flatten(0, 1) for x in (inputs.q, inputs.k, inputs.v))
        given = None if inputs.out is None else inputs.out.flatten(0, 1)
        rows, lse = impl.forward(dataclasses.replace(inputs, q=q, k=k, v=v, out=given))
        is_in_place = inputs.out is not None and rows is given
        out = inputs.out if is_in_place else rows.unflatten(0, (count, queries))
        assert out is not None
        return out, None if lse is None else lse.unflatten(0, (count, queries))

    return kernel


def skip_fully_masked_rows(spec: AttentionSpec, masked: int, kernel: DenseKernel) -> DenseKernel:
    """A dense kernel that is never shown the first `masked` queries, which see no key."""
    if not masked:
        return kernel

    def shortened(inputs: AttentionInputs) -> Result:
        q = inputs.q
        out, lse = kernel(dataclasses.replace(inputs, q=q[:, masked:], out=None))
        zeros, no_lse = empty_result(spec, q[:, :masked], inputs.sinks)
        lse = None if lse is None or no_lse is None else torch.cat([no_lse, lse], 1)
        return torch.cat([zeros, out], 1), lse

    return shortened

"""A backend for a paged cache. The core writes the new keys, and fills rows that see no key."""

import math
from collections.abc import Iterator
from functools import partial

import torch

from accel import AttentionBackend
from accel.plugin import (
    AttentionImpl,
    AttentionInputs,
    AttentionMetadata,
    Capabilities,
    DenseKernel,
    Feature,
    Layout,
    Result,
    Segments,
    VarlenImpl,
    to_device,
)


class ExamplePagedBackend(AttentionBackend):
    name = "EXAMPLE_PAGED_ATTN"
    capabilities = Capabilities(
        layouts=(Layout.PAGED,),
        dtypes=(torch.float32,),
        features=(Feature.WINDOW, Feature.LSE, Feature.UNALIGNED_CACHE),
    )

    def build_varlen(self, metadata: AttentionMetadata) -> AttentionImpl:
        return _PagedImpl(metadata)


class _PagedImpl(VarlenImpl):
    def kernels(self) -> Iterator[tuple[Segments, DenseKernel]]:
        """Once a step. A real kernel takes all sequences at once; this one takes one."""
        metadata, device = self.metadata, self.metadata.device
        segments = Segments.of(metadata).in_window(metadata, page_size=1)
        for i in range(len(segments)):
            one = segments[i : i + 1]
            slots = to_device(one.page_ids(metadata, page_size=1), device)
            positions, keys = (
                to_device(one.positions, device),
                torch.arange(len(slots), device=device),
            )
            visible = metadata.visibility.mask(positions[:, None], keys, len(slots))
            yield one, partial(self._kernel, slots, visible)

    def _kernel(
        self, slots: torch.Tensor, visible: torch.Tensor, inputs: AttentionInputs
    ) -> Result:
        """Once a layer. `inputs.k` and `inputs.v` are the cache's stores."""
        spec, size = self.metadata.spec, self.metadata.block_size
        k, v = (
            store[slots // size, slots % size].repeat_interleave(spec.group_size, 1)
            for store in (inputs.k, inputs.v)
        )
        scores = torch.einsum("ihd,jhd->ihj", inputs.q, k) * spec.scale
        scores = scores.masked_fill(~visible[:, None], -math.inf)
        return torch.einsum("ihj,jhd->ihd", scores.softmax(-1), v), scores.logsumexp(-1)

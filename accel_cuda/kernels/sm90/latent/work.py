"""The latent kernel's work for a plan. It calls the scheduler, and sizes grid and scratch."""

from accel import AttentionSpec
from accel.kernels import (
    MAX_KV_TILES,
    CtaGroups,
    DeviceRuntime,
    DeviceWorkList,
    Geometry,
    HostWorkList,
    partial_cost,
)
from accel.plugin import AttentionMetadata, BatchDescriptor, DeviceMetadata
from accel_cuda.kernels.sm90.latent.traits import TILE
from accel_cuda.kernels.work import Planner, Work

# Stream-K gives every sequence as many slices as the longest query has, so it takes only a few.
MAX_STREAM_SLICES = 4
MAX_STREAM_TOKENS = 16
PARTIAL_DISCOUNT = 4  # a partial has half the usual bytes, and a KV tile takes twice as long
WHOLE_SEQUENCE = 1 << 30  # with KV tiles of this size, the scheduler only lists the sequences


class LatentPlanner(Planner):
    """Its `Work` has `cta_groups` unless the step is sure to be in work tiles.

    Attributes:
        ctas: the grid, of which the kernel makes groups as each step needs them.
        stream_tokens: the most queries a sequence that stream-K takes.
    """

    def __init__(self, spec: AttentionSpec, runtime: DeviceRuntime) -> None:
        super().__init__(spec, runtime)
        group, kv_heads, sms = spec.group_size, spec.num_kv_heads, runtime.target.sms
        slices = -(-group // TILE)
        self._groups = max(sms // (slices * kv_heads), 1)
        self.ctas = self._groups * slices * kv_heads
        most_slices = min(MAX_STREAM_SLICES, self._groups * slices) // slices * slices
        self.stream_tokens = min(most_slices * TILE // group, MAX_STREAM_TOKENS)
        cost = partial_cost(spec) / PARTIAL_DISCOUNT
        self._geometry = Geometry(slices * TILE // group, TILE, self.ctas // slices, cost)

    def on_host(self, metadata: AttentionMetadata) -> Work:
        sizes = metadata.descriptor
        groups, queries = self._stream_k(sizes)
        if sizes.max_query_len > queries:
            groups = None
        listed = HostWorkList(self._runtime, metadata, self._geometry, groups)
        streams = groups and (sizes.has_capacity or listed.schedule.range_tiles)
        work = self._listed(listed, self._groups * bool(streams), 1, listed.block_table_address)
        return self._with_room(work, sizes.max_query_len)

    def on_device(self, metadata: DeviceMetadata) -> Work:
        groups, queries = self._stream_k(metadata.descriptor)
        listed = DeviceWorkList(self._runtime, metadata, self._geometry, groups, queries)
        work = self._listed_on_device(listed, metadata, self._groups * bool(groups), 1)
        return self._with_room(work, self.stream_tokens)  # nothing checks its capacity

    def _stream_k(self, sizes: BatchDescriptor) -> tuple[CtaGroups | None, int]:
        """Its groups, unless its counts would overflow, and the most queries that it takes."""
        if self._spec.has_key_indices:
            return CtaGroups(WHOLE_SEQUENCE, self._groups), max(sizes.max_query_len, 1)
        if sizes.sequences * (sizes.max_kv_len // TILE + 1) > MAX_KV_TILES:
            return None, 0
        return CtaGroups(TILE, self._groups), self.stream_tokens

    def _with_room(self, work: Work, max_query_len: int) -> Work:
        """For the partials of the splits that the kernel makes itself."""
        tokens = 1 if self._spec.has_key_indices else min(max_query_len or 1, self.stream_tokens)
        partials = 2 * min(work.cta_groups * tokens, self.ctas * TILE // self._spec.num_heads)
        work.num_partials = max(work.num_partials, partials)
        return work

"""How a plan's step is divided among the latent kernel's CTAs. It calls the scheduler."""

import math
from dataclasses import dataclass

from accel import AttentionSpec
from accel.kernels import (
    MAX_KV_TILES,
    CtaGroups,
    DeviceRuntime,
    DeviceWorkList,
    Geometry,
    HostWorkList,
    WorkList,
    partial_cost,
)
from accel.plugin import AttentionMetadata, BatchDescriptor, DeviceMetadata, Visibility
from accel_cuda.kernels.params import DENSE_SHAPE, LAYER, PROBLEM
from accel_cuda.kernels.sm90.latent.traits import TILE
from accel_cuda.kernels.sm90.work import LINE_INTS, PREFETCHED_LINES

MAX_SLICES = 8  # with more rows a sequence, work tiles take the place of stream-K
PARTIAL_DISCOUNT = 4  # a partial has half the usual bytes, and a KV tile takes twice as long
WHOLE_SEQUENCE = 1 << 30  # as a KV tile's size, it has the scheduler only list the sequences
SMS = 0
ONCE = 1


@dataclass(slots=True, kw_only=True)
class LatentWork:
    """For a plan with a capacity, the counts are upper bounds."""

    problem: bytes  # a packed `Problem`
    division: tuple[int, ...]  # the fields of `Division`
    work_list: WorkList
    group_ctas: int
    cta_groups: int
    num_split_records: int
    num_partials: int
    num_combines: int  # the records that the combine kernel has CTAs for


class LatentPlanner:
    def __init__(self, spec: AttentionSpec, runtime: DeviceRuntime) -> None:
        self._spec, self._runtime = spec, runtime
        visibility = Visibility.of(spec)
        layer = LAYER.pack_named(
            kv_heads=spec.num_kv_heads,
            window_left=visibility.window_left,
            window_right=visibility.window_right,
            scale=spec.scale * math.log2(math.e),
        )
        self._shape = DENSE_SHAPE.pack_named(layer, batch=1)

    def on_host(self, metadata: AttentionMetadata) -> LatentWork:
        sizes = metadata.descriptor
        slices, geometry, groups, queries = self._divide(sizes)
        if sizes.max_query_len > queries:
            groups = None
        listed = HostWorkList(self._runtime, metadata, geometry, groups)
        if not (sizes.has_capacity or listed.schedule.range_tiles):
            groups = None
        return self._work(listed, slices, geometry, groups and queries, listed.block_table_address)

    def on_device(self, metadata: DeviceMetadata) -> LatentWork:
        room = metadata.capacity
        slices, geometry, groups, queries = self._divide(metadata.descriptor)
        row_lines = room.max_kv_len // metadata.block_size // LINE_INTS
        return self._work(
            DeviceWorkList(self._runtime, metadata, geometry, groups, queries),
            slices,
            geometry,
            groups and queries,
            metadata.block_tables.data_ptr(),
            block_table_stride=metadata.table_stride,
            prefetched_lines=min(row_lines, PREFETCHED_LINES // room.sequences),
        )

    def _divide(self, sizes: BatchDescriptor) -> tuple[int, Geometry, CtaGroups | None, int]:
        """A CTA group's slices, its work tiles, and stream-K with the most queries that it takes."""
        spec, queries = self._spec, max(sizes.max_query_len, 1)
        slices = -(-queries * spec.group_size // TILE)
        if spec.has_key_indices or slices > MAX_SLICES:
            slices = -(-spec.group_size // TILE)
        tile_tokens = slices * TILE // spec.group_size
        sms = self._runtime.target.sms
        ctas = (SMS or sms) // slices or 1
        geometry = Geometry(tile_tokens, TILE, ctas, partial_cost(spec) / PARTIAL_DISCOUNT)
        most = ctas // spec.num_kv_heads or 1
        if spec.has_key_indices:
            return slices, geometry, CtaGroups(WHOLE_SEQUENCE, most), queries
        overflows = sizes.sequences * (sizes.max_kv_len // TILE + 1) > MAX_KV_TILES
        groups = None if overflows else CtaGroups(TILE, most)
        return slices, geometry, groups, min(queries, tile_tokens)

    def _work(
        self,
        listed: WorkList,
        slices: int,
        geometry: Geometry,
        stream_tokens: int | None,
        block_table: int,
        **table: int,
    ) -> LatentWork:
        spec = self._spec
        cta_groups = geometry.ctas // spec.num_kv_heads or 1
        # A group has a partial for each token of the jobs that begin and end its range.
        records = cta_groups * (1 if spec.has_key_indices else 2 * (stream_tokens or 0))
        problem = PROBLEM.pack_named(
            self._shape,
            work_list=listed.address,
            work_list_ints=listed.size,
            combines_at=listed.combines_at,
            sequences_at=listed.sequences_at,
            max_sequences=listed.max_sequences,
            block_table=block_table,
            **table,
        )
        return LatentWork(
            problem=problem,
            division=(stream_tokens or 0, ONCE and not spec.has_key_indices),
            work_list=listed,
            group_ctas=slices * spec.num_kv_heads,
            cta_groups=cta_groups,
            num_split_records=records,
            num_partials=max(records, listed.max_partials),
            num_combines=records or listed.max_combines,
        )

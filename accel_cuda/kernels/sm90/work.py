"""What the launches of one dense shape or one plan have in common. It calls the scheduler."""

import math
from dataclasses import dataclass, replace

from accel import AttentionSpec
from accel.kernels import (
    MAX_KV_TILES,
    CtaGroups,
    DeviceRuntime,
    DeviceWorkList,
    Geometry,
    HostWorkList,
    WorkList,
    best_tiling,
    partial_cost,
    swizzle_heads,
)
from accel.plugin import AttentionMetadata, BatchDescriptor, DeviceMetadata, Visibility
from accel_cuda.kernels.params import DENSE_SHAPE, LAYER, PROBLEM
from accel_cuda.kernels.sm90.traits import (
    CTAS_PER_SM,
    DECODE_ROWS,
    MAX_SMS,
    TILE_KEYS,
    KernelTraits,
)

LOG2_E = math.log2(math.e)
LINE_INTS = 32
PREFETCHED_LINES = 2048  # of an engine's block table, in all
FEW_TILES = 4  # for each SM; with more, the largest tile is always the best


@dataclass(slots=True, kw_only=True)
class Work:
    """For a plan with a capacity, the counts are upper bounds."""

    problem: bytes  # a packed `Problem`
    out_sizes: tuple[int, ...]  # of all axes but the first
    out_strides: tuple[int, ...]
    num_jobs: int  # of the tile kernel: work tiles times KV heads
    num_combines: int
    num_partials: int
    work_list: WorkList | None = None
    cta_groups: int = 0  # of the decode kernel, which then does any combines too
    ctas_per_sm: int = 0  # of the decode kernel


class WorkPlanner:
    """Makes the `Work` for one spec on one device. A server calls it at every step."""

    def __init__(self, spec: AttentionSpec, traits: KernelTraits, runtime: DeviceRuntime) -> None:
        spec = replace(spec, num_kv_heads=spec.num_heads // traits.group)
        self._spec, self._runtime = spec, runtime
        self.sms = sms = min(runtime.target.sms, MAX_SMS)
        self._geometry = Geometry(traits.tile_tokens, TILE_KEYS, sms, partial_cost(spec))
        self._decode_queries = DECODE_ROWS // traits.group if traits.has_decode else 0
        self._cta_groups = {
            ctas: CtaGroups(
                tile_keys=traits.decode_warps // ctas * traits.warp_keys,
                most=ctas * sms // spec.num_kv_heads or 1,
            )
            for ctas in CTAS_PER_SM
        }
        visibility = Visibility.of(spec)
        self._layer = LAYER.pack_named(
            kv_heads=spec.num_kv_heads,
            window_left=visibility.window_left,
            window_right=visibility.window_right,
            chunk=visibility.chunk,
            scale=(spec.softcap or spec.scale) * LOG2_E,
            softcap_scale=spec.scale / (spec.softcap or 1),
            bias_scale=1 / (spec.softcap or spec.scale),
        )
        self._not_dense = DENSE_SHAPE.pack_named(self._layer, batch=1)
        self._row_sizes = heads, size = spec.num_heads, spec.value_head_size
        self._row_strides = heads * size, size, 1

    def dense(self, descriptor: BatchDescriptor) -> Work:
        spec, batch = self._spec, descriptor.sequences
        queries, keys = descriptor.max_query_len, descriptor.max_kv_len
        tile_tokens, splits = best_tiling(spec, self._geometry, batch, queries, keys)
        batch_heads, work_tiles = batch * spec.num_kv_heads, -(-queries // tile_tokens) * splits
        # Only where tiles differ in cost is it worth starting the long ones of several heads first.
        is_uneven = spec.is_causal and keys <= (spec.window or keys) + tile_tokens
        swizzle = swizzle_heads(spec, batch_heads, keys) if is_uneven else 1
        shape = DENSE_SHAPE.pack(self._layer, batch, queries, keys, tile_tokens, splits)
        combines = batch * queries * (splits > 1)
        return Work(
            problem=PROBLEM.pack_named(shape, num_work_tiles=work_tiles, swizzle_heads=swizzle),
            out_sizes=(queries, *self._row_sizes),
            out_strides=(queries * self._row_strides[0], *self._row_strides),
            num_jobs=batch_heads * work_tiles,
            num_combines=combines,
            num_partials=combines * splits,
        )

    def on_host(self, metadata: AttentionMetadata) -> Work:
        descriptor, geometry = metadata.descriptor, self._geometry
        ctas_per_sm, groups = 0, None
        if 0 < descriptor.max_query_len <= self._decode_queries:
            ctas_per_sm, groups = self._decode_grid(descriptor)
        if not (groups or descriptor.has_capacity):
            geometry = self._fitted_geometry(metadata)
        listed = HostWorkList(self._runtime, metadata, geometry, groups)
        table, planned = listed.block_table_address, listed.schedule
        if descriptor.has_capacity:
            return self._listed(listed, groups.most if groups else 0, ctas_per_sm, table)
        return self._listed(
            listed, planned.cta_groups, ctas_per_sm, table, listed.max_tiles, planned.swizzle_heads
        )

    def on_device(self, metadata: DeviceMetadata) -> Work:
        """Whatever the capacity, a step of few queries a sequence goes to the decode kernel."""
        room, queries = metadata.capacity, self._decode_queries
        ctas_per_sm, groups = self._decode_grid(metadata.descriptor) if queries else (0, None)
        row_lines = room.max_kv_len // metadata.block_size // LINE_INTS
        return self._listed(
            DeviceWorkList(self._runtime, metadata, self._geometry, groups, queries),
            groups.most if groups else 0,
            ctas_per_sm,
            metadata.block_tables.data_ptr(),
            table_stride=metadata.table_stride,
            prefetched_lines=min(row_lines, PREFETCHED_LINES // room.sequences),
        )

    def _listed(
        self,
        listed: WorkList,
        cta_groups: int,
        ctas_per_sm: int,
        block_table: int,
        work_tiles: int = 0,
        swizzle: int = 0,
        table_stride: int = 0,
        prefetched_lines: int = 0,
    ) -> Work:
        problem = PROBLEM.pack(
            self._not_dense, work_tiles, swizzle,
            listed.address, listed.size, listed.combines_at, listed.sequences_at,
            listed.query_rows_at,
            listed.max_combines, listed.max_sequences, isinstance(listed, DeviceWorkList),
            block_table, table_stride, prefetched_lines,
        )  # fmt: skip
        return Work(
            problem=problem,
            out_sizes=self._row_sizes,
            out_strides=self._row_strides,
            num_jobs=listed.max_tiles * self._spec.num_kv_heads,
            num_combines=listed.max_combines,
            num_partials=listed.max_partials,
            work_list=listed,
            cta_groups=cta_groups,
            ctas_per_sm=ctas_per_sm,
        )

    def _fitted_geometry(self, metadata: AttentionMetadata) -> Geometry:
        """A short prefill of about equal lengths gets smaller tiles, to fill the chip."""
        spec, largest, tokens = self._spec, self._geometry, metadata.total_queries
        sequences, queries, keys = (
            len(metadata.kv_lens),
            metadata.max_query_len,
            metadata.max_kv_len,
        )
        tiles = tokens * spec.num_kv_heads / largest.tile_tokens
        is_even = queries * spec.group_size > 64 and sequences * queries < 2 * tokens
        if not (is_even and keys and tiles < FEW_TILES * self.sms):
            return largest
        tile_tokens, _ = best_tiling(spec, largest, sequences, queries, keys)
        return largest._replace(tile_tokens=tile_tokens)

    def _decode_grid(self, sizes: BatchDescriptor) -> tuple[int, CtaGroups | None]:
        """The decode kernel's CTAs per SM and its CTA groups, unless its counts would overflow."""
        # Where a CTA would have several sequences, two of half the size hide each other's combines.
        ctas_per_sm = 2 if sizes.sequences * self._spec.num_kv_heads > self.sms else 1
        groups = self._cta_groups[ctas_per_sm]
        if sizes.sequences * (sizes.max_kv_len // groups.tile_keys + 1) > MAX_KV_TILES:
            return 0, None
        return ctas_per_sm, groups

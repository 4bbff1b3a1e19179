"""Divides a dense shape or a plan between Hopper's kernels. It calls the scheduler."""

from dataclasses import replace

from accel import AttentionSpec
from accel.kernels import (
    DeviceRuntime,
    DeviceWorkList,
    Geometry,
    HostWorkList,
    best_tiling,
    partial_cost,
    swizzle_heads,
)
from accel.plugin import AttentionMetadata, BatchDescriptor, DeviceMetadata
from accel_cuda.kernels.decode import DecodeGrid
from accel_cuda.kernels.params import DENSE_SHAPE, PROBLEM
from accel_cuda.kernels.sm90.decode import HopperDecodeTraits
from accel_cuda.kernels.sm90.traits import MAX_SMS, TILE_KEYS, KernelTraits
from accel_cuda.kernels.work import Planner, Work

FEW_TILES = 4  # for each SM; with more, the largest tile is always the best


class WorkPlanner(Planner):
    def __init__(self, spec: AttentionSpec, traits: KernelTraits, runtime: DeviceRuntime) -> None:
        spec = replace(spec, num_kv_heads=spec.num_heads // traits.group)
        super().__init__(spec, runtime)
        self.sms = sms = min(runtime.target.sms, MAX_SMS)
        self._geometry = Geometry(traits.tile_tokens, TILE_KEYS, sms, partial_cost(spec))
        self.decode_traits = decode = HopperDecodeTraits.of(spec, traits.block_size)
        self._decode = decode and DecodeGrid(spec, decode, sms)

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
        if self._decode and 0 < descriptor.max_query_len <= self._decode.max_queries:
            ctas_per_sm, groups = self._decode.choose(descriptor)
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
        queries = self._decode.max_queries if self._decode else 0
        ctas_per_sm, groups = (
            self._decode.choose(metadata.descriptor) if self._decode else (0, None)
        )
        listed = DeviceWorkList(self._runtime, metadata, self._geometry, groups, queries)
        work = self._listed_on_device(listed, metadata, groups.most if groups else 0, ctas_per_sm)
        work.expects_decodes = metadata.capacity.tokens <= metadata.capacity.sequences * queries
        return work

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

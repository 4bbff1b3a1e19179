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
    should_stagger,
    staggered_tiles,
    swizzle_heads,
)
from accel.plugin import AttentionMetadata, BatchDescriptor, DeviceMetadata
from accel_cuda.kernels.decode import DecodeGrid
from accel_cuda.kernels.params import DENSE_SHAPE, PROBLEM
from accel_cuda.kernels.sm90.decode import HopperDecodeTraits
from accel_cuda.kernels.sm90.traits import MAX_SMS, TILE_KEYS, KernelTraits
from accel_cuda.kernels.work import Planner, Work

FEW_TILES = 4  # for each SM; with more, the largest tile is always the best
# An SM of the decode kernel reads about 25 bytes a cycle. These are `Geometry.decode_cost`.
BESIDE_FP8_PRODUCTS, BESIDE_WIDENED_KEYS = 0.38, 0.33


class WorkPlanner(Planner):
    def __init__(self, spec: AttentionSpec, traits: KernelTraits, runtime: DeviceRuntime) -> None:
        spec = replace(spec, num_kv_heads=spec.num_heads // traits.group)
        super().__init__(spec, runtime)
        self.sms = sms = min(runtime.target.sms, MAX_SMS)
        decode_cost = BESIDE_FP8_PRODUCTS if traits.qk_8_bit else BESIDE_WIDENED_KEYS
        self._geometry = Geometry(
            tile_tokens=traits.tile_tokens,
            tile_keys=TILE_KEYS,
            ctas=sms,
            partial_cost=partial_cost(spec),
            staggered_tiles=0 if spec.sparse_block else staggered_tiles(spec, TILE_KEYS),
            decode_cost=decode_cost if spec.kv_dtype else 0,
        )
        self._state_bytes = traits.state_bytes
        self.decode_traits = decode = HopperDecodeTraits.of(spec, traits.block_size)
        self._decode = decode and DecodeGrid(spec, decode, sms)

    def dense(self, descriptor: BatchDescriptor) -> Work:
        spec, batch = self._spec, descriptor.sequences
        queries, keys = descriptor.max_query_len, descriptor.max_kv_len
        tile_tokens, splits = best_tiling(spec, self._geometry, batch, queries, keys)
        batch_heads, work_tiles = batch * spec.num_kv_heads, -(-queries // tile_tokens) * splits
        jobs = batch_heads * work_tiles
        staggered = self.sms if splits == 1 and self._staggers(jobs, queries, keys) else 0
        # Only where tiles differ in cost is it worth starting the long ones of several heads first.
        is_uneven = spec.is_causal and keys <= (spec.window or keys) + tile_tokens
        swizzle = swizzle_heads(spec, batch_heads, keys) if is_uneven and not staggered else 1
        shape = DENSE_SHAPE.pack(self._layer, batch, queries, keys, tile_tokens, splits)
        combines = batch * queries * (splits > 1)
        return Work(
            problem=PROBLEM.pack_named(
                shape, num_work_tiles=work_tiles, swizzle_heads=swizzle, staggered_jobs=staggered
            ),
            out_sizes=(queries, *self._row_sizes),
            out_strides=(queries * self._row_strides[0], *self._row_strides),
            num_jobs=jobs,
            num_combines=combines,
            num_partials=combines * splits,
            state_bytes=staggered * self._state_bytes,
        )

    def on_host(self, metadata: AttentionMetadata) -> Work:
        descriptor, geometry = metadata.descriptor, self._geometry
        ctas_per_sm, groups = 0, None
        queries = self._decode.max_queries if self._decode else 0
        is_decode = 0 < descriptor.max_query_len <= queries
        is_exact = not (descriptor.has_capacity or metadata.has_device_values)
        may_run_both = geometry.decode_cost and is_exact and descriptor.max_query_len > queries
        if self._decode and (is_decode or may_run_both):
            ctas_per_sm, groups = self._decode.choose(descriptor)
        if not ((groups and is_decode) or descriptor.has_capacity):
            geometry = self._fitted_geometry(metadata)
        listed = HostWorkList(self._runtime, metadata, geometry, groups, queries)
        table, planned = listed.block_table_address, listed.schedule
        if descriptor.has_capacity:
            work = self._listed(listed, groups.most if groups else 0, ctas_per_sm, table)
            work.state_bytes = self._room_for_states(descriptor)
            return work
        work = self._listed(
            listed, planned.cta_groups, ctas_per_sm, table,
            listed.max_tiles, planned.swizzle_heads, planned.staggered_jobs, planned.tile_ctas,
        )  # fmt: skip
        work.state_bytes = planned.staggered_jobs * self._state_bytes
        return work

    def on_device(self, metadata: DeviceMetadata) -> Work:
        """Whatever the capacity, a step of few queries a sequence goes to the decode kernel."""
        queries = self._decode.max_queries if self._decode else 0
        ctas_per_sm, groups = (
            self._decode.choose(metadata.descriptor) if self._decode else (0, None)
        )
        room, geometry = metadata.capacity, self._geometry
        expects_decodes = room.tokens <= room.sequences * queries
        if expects_decodes or not groups or room.max_query_len <= queries:
            geometry = geometry._replace(decode_cost=0)
        if not (state_bytes := self._room_for_states(metadata.descriptor)):
            geometry = geometry._replace(staggered_tiles=0)  # nothing checks its capacity
        listed = DeviceWorkList(self._runtime, metadata, geometry, groups, queries)
        work = self._listed_on_device(listed, metadata, groups.most if groups else 0, ctas_per_sm)
        work.expects_decodes, work.may_run_both = expects_decodes, geometry.decode_cost > 0
        work.state_bytes = state_bytes
        return work

    def _staggers(self, jobs: int, queries: int, keys: int) -> bool:
        """Of a dense call."""
        if self._spec.window or self._spec.chunk:
            return False
        mean = keys - queries / 2 if self._spec.is_causal else keys
        return should_stagger(jobs, mean / TILE_KEYS, -(-keys // TILE_KEYS), self._geometry)

    def _room_for_states(self, capacity: BatchDescriptor) -> int:
        """Only a prefill is staggered."""
        return self.sms * self._state_bytes * (capacity.max_query_len > self._geometry.tile_tokens)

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

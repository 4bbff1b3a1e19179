"""What the launches of one dense shape or one plan have in common. It calls the scheduler."""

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
    best_tiling,
    partial_cost,
    swizzle_heads,
)
from accel.plugin import AttentionMetadata, BatchDescriptor, DeviceMetadata, Visibility
from accel_cuda.kernels.params import PROBLEM
from accel_cuda.kernels.sm90.traits import DECODE_ROWS, TILE_KEYS, KernelTraits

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


def dense_work(
    spec: AttentionSpec, traits: KernelTraits, sms: int, descriptor: BatchDescriptor
) -> Work:
    batch, queries, keys = descriptor.sequences, descriptor.max_query_len, descriptor.max_kv_len
    tile_tokens, splits = best_tiling(
        spec, _geometry(spec, traits.tile_tokens, sms), batch, queries, keys
    )
    batch_heads, work_tiles = batch * spec.num_kv_heads, -(-queries // tile_tokens) * splits
    # Only where tiles differ in cost is it worth starting the long ones of several heads first.
    is_uneven = spec.is_causal and keys <= (spec.window or keys) + tile_tokens
    combines = batch * queries * (splits > 1)
    heads, size = spec.num_heads, spec.value_head_size
    return Work(
        problem=_problem(
            spec,
            batch=batch,
            num_work_tiles=work_tiles,
            swizzle_heads=swizzle_heads(spec, batch_heads, keys) if is_uneven else 1,
            queries=queries,
            keys=keys,
            tile_tokens=tile_tokens,
            num_splits=splits,
        ),
        out_sizes=(queries, heads, size),
        out_strides=(queries * heads * size, heads * size, size, 1),
        num_jobs=batch_heads * work_tiles,
        num_combines=combines,
        num_partials=combines * splits,
    )


def planned_work(
    runtime: DeviceRuntime, metadata: AttentionMetadata, traits: KernelTraits, sms: int
) -> Work:
    spec, capacity, descriptor = metadata.spec, metadata.capacity, metadata.descriptor
    ctas_per_sm, groups = 0, None
    if 0 < descriptor.max_query_len <= _decode_queries(traits):
        ctas_per_sm, groups = _decode_grid(spec, descriptor, traits, sms)
    tile_tokens = traits.tile_tokens if groups or capacity else _tile_tokens(metadata, traits, sms)
    listed = HostWorkList(runtime, metadata, _geometry(spec, tile_tokens, sms), groups)
    return _listed_work(
        spec,
        listed,
        groups.most if capacity and groups else listed.schedule.cta_groups,
        ctas_per_sm,
        num_work_tiles=0 if capacity else listed.max_tiles,
        swizzle_heads=0 if capacity else listed.schedule.swizzle_heads,
        block_table=listed.block_table_address,
    )


def device_work(
    runtime: DeviceRuntime, metadata: DeviceMetadata, traits: KernelTraits, sms: int
) -> Work:
    """Whatever the capacity, a step of few queries a sequence goes to the decode kernel."""
    spec, room, queries = metadata.spec, metadata.capacity, _decode_queries(traits)
    ctas_per_sm, groups = (
        _decode_grid(spec, metadata.descriptor, traits, sms) if queries else (0, None)
    )
    geometry = _geometry(spec, traits.tile_tokens, sms)
    row_lines = room.max_kv_len // metadata.block_size // LINE_INTS
    return _listed_work(
        spec,
        DeviceWorkList(runtime, metadata, geometry, groups, queries),
        groups.most if groups else 0,
        ctas_per_sm,
        block_table=metadata.block_tables.data_ptr(),
        block_table_stride=metadata.table_stride,
        prefetched_lines=min(row_lines, PREFETCHED_LINES // room.sequences),
    )


def _listed_work(
    spec: AttentionSpec, listed: WorkList, cta_groups: int, ctas_per_sm: int, **fields: int
) -> Work:
    heads, size = spec.num_heads, spec.value_head_size
    return Work(
        problem=_problem(
            spec,
            batch=1,
            work_list=listed.address,
            work_list_ints=listed.size,
            combines_at=listed.combines_at,
            sequences_at=listed.sequences_at,
            max_combines=listed.max_combines,
            max_sequences=listed.max_sequences,
            **fields,
        ),
        out_sizes=(heads, size),
        out_strides=(heads * size, size, 1),
        num_jobs=listed.max_tiles * spec.num_kv_heads,
        num_combines=listed.max_combines,
        num_partials=listed.max_partials,
        work_list=listed,
        cta_groups=cta_groups,
        ctas_per_sm=ctas_per_sm,
    )


def _geometry(spec: AttentionSpec, tile_tokens: int, sms: int) -> Geometry:
    return Geometry(tile_tokens, TILE_KEYS, sms, partial_cost(spec))


def _problem(spec: AttentionSpec, **sizes: int) -> bytes:
    visibility = Visibility.of(spec)
    return PROBLEM.pack_named(
        kv_heads=spec.num_kv_heads,
        window_left=visibility.window_left,
        window_right=visibility.window_right,
        scale=(spec.softcap or spec.scale) * LOG2_E,
        softcap_scale=spec.scale / (spec.softcap or 1),
        **sizes,
    )


def _tile_tokens(metadata: AttentionMetadata, traits: KernelTraits, sms: int) -> int:
    """A short prefill of about equal lengths gets smaller tiles, to fill the chip."""
    spec, descriptor, largest = metadata.spec, metadata.descriptor, traits.tile_tokens
    sequences, queries, keys = descriptor.sequences, descriptor.max_query_len, descriptor.max_kv_len
    tiles = metadata.total_queries * spec.num_kv_heads / largest
    is_even = queries * spec.group_size > 64 and sequences * queries < 2 * metadata.total_queries
    if not (is_even and keys and tiles < FEW_TILES * sms):
        return largest
    tile_tokens, _ = best_tiling(spec, _geometry(spec, largest, sms), sequences, queries, keys)
    return tile_tokens


def _decode_queries(traits: KernelTraits) -> int:
    """The most queries of a sequence that the decode kernel takes."""
    return DECODE_ROWS // traits.group if traits.has_decode else 0


def _decode_grid(
    spec: AttentionSpec, sizes: BatchDescriptor, traits: KernelTraits, sms: int
) -> tuple[int, CtaGroups | None]:
    """The decode kernel's CTAs per SM and its CTA groups, unless its counts would overflow."""
    heads = spec.num_kv_heads
    # Where a CTA would have several sequences, two of half the size hide each other's combines.
    ctas_per_sm = 2 if sizes.sequences * heads > sms else 1
    tile_keys = traits.decode_warps // ctas_per_sm * traits.warp_keys
    if sizes.sequences * (sizes.max_kv_len // tile_keys + 1) > MAX_KV_TILES:
        return 0, None
    return ctas_per_sm, CtaGroups(tile_keys, ctas_per_sm * sms // heads or 1)

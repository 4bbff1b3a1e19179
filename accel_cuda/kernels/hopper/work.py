"""The sizes of the launches for one dense shape or one plan."""

from typing import NamedTuple

from accel.attn.shape import Shape
from accel.attn.step import Step

from accel.attn.spec import AttentionSpec
from accel_cuda.kernels.entries import Geometry
from accel_cuda.kernels.hopper.tiling import best_tiling
from accel_cuda.kernels.hopper.variant import DECODE_ROWS, Variant
from accel_cuda.kernels.schedule import section_heads
from accel_cuda.kernels.shares import MAX_STEPS, Teams
from accel_cuda.kernels.worklist import WorkList

FEW_TILES = 4  # for each multiprocessor; with more, the largest tile is always the best


class Work(NamedTuple):
    """layout.cuh says which sizes the kernels take from the work list instead."""

    out_shape: tuple[int, ...]
    out_strides: tuple[int, ...]
    items: int
    entries: int
    section: int
    merges: int
    slots: int
    places: tuple[int, int, int]  # Call.work to Call.blocks_at
    sizes: tuple[int, int, int, int]  # Call.batch to Call.pieces
    listed: WorkList | None = None
    teams: int = 0  # of the decode kernel, which then does any merges too
    crowd: int = 0  # its blocks on each multiprocessor


def dense_work(spec: AttentionSpec, geometry: Geometry, shape: Shape) -> Work:
    batch, queries, keys = shape[:3]
    tile_tokens, pieces = best_tiling(spec, geometry, batch, queries, keys)
    pairs, tiles = batch * spec.num_kv_heads, -(-queries // tile_tokens)
    # Only where tiles differ in cost is it worth starting the long ones of several heads first.
    is_uneven = spec.is_causal and keys <= (spec.window or keys) + tile_tokens
    section = section_heads(spec, pairs, keys) if is_uneven else 1
    merges = batch * queries * (pieces > 1)
    heads, size = spec.num_heads, spec.value_head_size
    return Work(
        out_shape=(batch, queries, heads, size),
        out_strides=(queries * heads * size, heads * size, size, 1),
        items=pairs * tiles * pieces,
        entries=tiles * pieces,
        section=section,
        merges=merges,
        slots=merges * pieces,
        places=(0, tile_tokens, 0),
        sizes=(batch, queries, keys, pieces),
    )


def listed_work(step: Step, geometry: Geometry, variant: Variant) -> Work:
    spec, room = step.spec, step.capacity
    crowd, teams = _decode_teams(step, geometry.workers, variant)
    listed = WorkList(step, geometry if teams or room else _fitted(step, geometry), teams)
    heads, size, planned = spec.num_heads, spec.value_head_size, listed.schedule
    return Work(
        out_shape=(step.num_tokens, heads, size),
        out_strides=(heads * size, size, 1),
        items=listed.max_entries * spec.num_kv_heads,
        entries=0 if room else listed.max_entries,
        section=0 if room else planned.section_heads,
        merges=listed.max_merges,
        slots=listed.max_slots,
        places=(listed.address, listed.merges_at, listed.blocks_at),
        sizes=(1, 0, listed.max_merges, listed.size),
        listed=listed,
        teams=teams.most if room and teams else planned.teams,
        crowd=crowd,
    )


def _fitted(step: Step, geometry: Geometry) -> Geometry:
    """With smaller tiles, if the step is a short prefill of about equal lengths."""
    spec, (sequences, queries, keys) = step.spec, step.shape[:3]
    tiles = step.total_queries * spec.num_kv_heads / geometry.tile_tokens
    is_even = queries * spec.group_size > 64 and sequences * queries < 2 * step.total_queries
    if not (is_even and keys and tiles < FEW_TILES * geometry.workers):
        return geometry
    tile_tokens, _ = best_tiling(spec, geometry, sequences, queries, keys)
    return Geometry(tile_tokens, *geometry[1:])


def _decode_teams(step: Step, workers: int, variant: Variant) -> tuple[int, Teams | None]:
    """The decode kernel's crowd and teams, if it can serve this plan."""
    heads, (sequences, queries, keys) = step.spec.num_kv_heads, step.shape[:3]
    # Where a block would have several sequences, two of half the size hide each other's joins.
    crowd = 2 if sequences * heads > workers else 1
    step_keys = variant.decode_warps // crowd * variant.warp_keys
    is_decode = variant.paged and 0 < queries * variant.group <= DECODE_ROWS
    if not is_decode or sequences * (keys // step_keys + 1) > MAX_STEPS:
        return 0, None
    return crowd, Teams(step_keys, crowd * workers // heads or 1)

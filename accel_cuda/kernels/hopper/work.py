"""The sizes of the launches for one dense shape or one plan."""

from typing import NamedTuple

from accel.attn.shape import Shape
from accel.attn.spec import AttentionSpec
from accel.attn.step import Step
from accel_cuda.kernels.entries import MERGE_STEPS, Geometry
from accel_cuda.kernels.hopper.variant import DECODE_ROWS, Variant
from accel_cuda.kernels.schedule import section_heads
from accel_cuda.kernels.shares import MAX_STEPS, Teams
from accel_cuda.kernels.worklist import WorkList

MAX_SPLIT_WAVES = 4


class Work(NamedTuple):
    """layout.cuh says which sizes the kernels take from the work list instead."""

    out_shape: tuple[int, ...]
    out_strides: tuple[int, ...]
    items: int
    entries: int
    section: int
    merges: int
    slots: int
    sizes: tuple[int, int, int, int]  # Call.batch to Call.pieces
    listed: WorkList | None = None
    teams: int = 0  # of the decode kernel, which then does any merges too
    crowd: int = 0  # its blocks on each multiprocessor


def dense_work(spec: AttentionSpec, geometry: Geometry, shape: Shape) -> Work:
    (batch, queries, keys), (tile_tokens, tile_keys, workers) = shape[:3], geometry
    pairs, tiles = batch * spec.num_kv_heads, -(-queries // tile_tokens)
    span = min(keys, (spec.window or keys) * (1 if spec.is_causal else 2) + tile_tokens)
    rows = min(queries, tile_tokens) * spec.group_size
    pieces = _dense_pieces(pairs * tiles, -(-span // tile_keys), rows, workers)
    # Only where tiles differ in cost is it worth starting the long ones of several heads first.
    is_uneven = spec.is_causal and span == keys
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
        sizes=(batch, queries, keys, pieces),
    )


def _dense_pieces(items: int, steps: int, rows: int, workers: int) -> int:
    """Into how many ranges to cut the keys, when there are too few items to fill the chip."""

    def cost(pieces: int) -> float:
        per_item = -(-steps // pieces) + 0.5 + (pieces > 1) * rows / 64
        return -(-items * pieces // workers) * per_item + (pieces > 1) * MERGE_STEPS

    filling = (min(waves * workers // items, steps) for waves in range(1, MAX_SPLIT_WAVES + 1))
    return min([1, *filter(None, filling)], key=cost)


def listed_work(step: Step, geometry: Geometry, variant: Variant) -> Work:
    spec, room = step.spec, step.capacity
    crowd, teams = _decode_teams(step, geometry.workers, variant)
    listed = WorkList(step, geometry, teams)
    heads, size, planned = spec.num_heads, spec.value_head_size, listed.schedule
    return Work(
        out_shape=(step.num_tokens, heads, size),
        out_strides=(heads * size, size, 1),
        items=listed.max_entries * spec.num_kv_heads,
        entries=0 if room else listed.max_entries,
        section=0 if room else planned.section_heads,
        merges=listed.max_merges,
        slots=listed.max_slots,
        sizes=(1, 0, listed.max_merges, listed.size),
        listed=listed,
        teams=teams.most if room and teams else planned.teams,
        crowd=crowd,
    )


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

"""A mixed step on two kernels at once: its decodes by stream-K on some SMs, and the rest in tiles.

Over an 8-bit cache, a decode in a work tile would wait for arithmetic and not for memory.
"""

from accel.attn.metadata import AttentionMetadata
from accel.attn.spec import AttentionSpec
from accel.kernels.schedule import host, stream_k
from accel.kernels.schedule.split_kv import FIXED_ROWS, JOB_COST
from accel.kernels.schedule.stream_k import CtaGroups
from accel.kernels.schedule.tiles import KEY_BEGIN, KEY_END, SEQUENCE, TOKENS, Geometry, Schedule
from accel.utils.index import Ints, cdiv

IN_WORK_TILES = 1.6  # how much more decodes cost there than in the decode kernel


def fixed_tokens(spec: AttentionSpec) -> float:
    """A KV tile takes as long as its tokens and this many more."""
    return FIXED_ROWS / spec.group_size


def decode_groups(decodes: float, others: float, groups: int) -> int:
    """How many CTA groups take the decodes, so that both kernels end together. It may be none."""
    if groups < 2 or not others:
        return 0
    fewer = max(min(int(groups * decodes / (decodes + others)), groups - 1), 1)
    more = min(fewer + 1, groups - 1)
    count = more if decodes * (groups - more) > others * fewer else fewer
    time = max(decodes / count, others / (groups - count))
    return count if time * groups < others + decodes * IN_WORK_TILES else 0


def schedule(
    metadata: AttentionMetadata,
    geometry: Geometry,
    groups: CtaGroups,
    decode_queries: int,
    kv_offsets: Ints,
) -> Schedule:
    """A sequence of up to `decode_queries` queries is a decode."""
    taken = metadata.query_lens <= decode_queries
    if not taken.any():
        return host.schedule(metadata, geometry, kv_offsets, None)
    tiles = host.work_tiles(metadata, geometry.tile_tokens, kv_offsets)
    is_decode = taken[tiles[SEQUENCE]]
    costs = cdiv(tiles[KEY_END] - tiles[KEY_BEGIN], geometry.tile_keys) + JOB_COST
    fixed = fixed_tokens(metadata.spec)
    pace = (fixed + tiles[TOKENS]) / (fixed + geometry.tile_tokens)
    decodes = costs[is_decode].sum() * geometry.decode_cost
    count = decode_groups(decodes, (costs * pace)[~is_decode].sum(), groups.most)
    if not count:
        return host.balance(metadata, geometry, tiles, kv_offsets)
    ctas = max(geometry.ctas * (groups.most - count) // groups.most, 1)
    tiled = host.balance(metadata, geometry._replace(ctas=ctas), tiles[:, ~is_decode], kv_offsets)
    ranges = stream_k.schedule(metadata, groups._replace(most=count), kv_offsets, taken)
    return tiled._replace(
        tile_ctas=ctas,
        sequences=ranges.sequences,
        range_tiles=ranges.range_tiles,
        cta_groups=groups.most if len(tiled.combines) else ranges.cta_groups,  # they combine too
    )

"""How large a tile is: one table, cut down to what a chip can hold."""

import enum
from typing import NamedTuple

from accel.kernels.runtime import Target
from accel.kernels.triton.traits import KEY_MASK, MIN_DOT_SIZE, NO_MASK, KernelTraits


class Phase(enum.IntEnum):
    DECODE = 0
    SHORT = 1  # short or mixed sequences, which would leave a taller tile part empty
    LONG = 2
    PICKED = 3  # one token, with key indices


class Tile(NamedTuple):
    rows: int  # query tokens times the heads of a group
    keys: int
    warps: int
    stages: int
    resident: int  # CTAs that an SM runs at once, if shared memory allows
    edge_keys: int = 64  # at most, in a tile that needs a mask
    copies_tiles: bool = False
    reads_ahead: bool = False
    lags: int = 0


# By the widest head that the row serves, then by `Phase`.
TENSOR_CORE_TILES = {
    64: (Tile(16, 64, 4, 3, 4), Tile(64, 64, 4, 3, 3), Tile(128, 64, 8, 3, 2)),
    128: (Tile(16, 64, 4, 3, 3), Tile(64, 64, 4, 2, 2), Tile(128, 64, 8, 3, 1)),
    256: (Tile(16, 32, 4, 3, 2), Tile(64, 32, 4, 2, 2), Tile(128, 32, 8, 3, 1)),
    512: (Tile(16, 32, 4, 2, 2), Tile(32, 32, 8, 2, 1), Tile(32, 32, 8, 2, 1)),
}
# For float32, and for chips on which Triton uses no tensor cores.
SCALAR_TILES = {
    64: (Tile(16, 32, 4, 2, 4), Tile(32, 32, 4, 2, 2), Tile(32, 32, 4, 2, 2)),
    128: (Tile(16, 32, 8, 2, 2), Tile(32, 16, 8, 2, 1), Tile(32, 16, 8, 2, 1)),
    512: (Tile(16, 16, 8, 2, 1), Tile(16, 16, 8, 2, 1), Tile(16, 16, 8, 2, 1)),
}
LONG_ROWS = 512  # per sequence and KV head, on average

REGISTERS = 65536  # of an SM


def phase_of(traits: KernelTraits, sequences: int, tokens: int, max_query_len: int) -> Phase:
    group = 1 if traits.sparse_block else traits.group
    if max_query_len * group <= MIN_DOT_SIZE:
        return Phase.DECODE
    return Phase.LONG if tokens * group >= LONG_ROWS * sequences else Phase.SHORT


def choose_tile(traits: KernelTraits, target: Target, phase: Phase) -> Tile:
    table = TENSOR_CORE_TILES if traits.itemsize == 2 and target.has_tensor_cores else SCALAR_TILES
    widest = max(traits.head_width, traits.value_width)
    if phase is Phase.PICKED:
        phase = phase_of(traits, 1, 1, 1)
    tile = next(tiles[phase] for width, tiles in table.items() if widest <= width)
    if size := traits.sparse_block:
        tile = tile if tile.rows <= size else next(t[Phase.SHORT] for w, t in table.items() if widest <= w)
        tile = tile._replace(keys=min(tile.keys, size))
    tile = tile._replace(stages=min(tile.stages, target.max_stages or tile.stages))
    while _shared_bytes(traits, target, tile) > target.shared_bytes and (less := smaller(tile)):
        tile = less
    fitting = target.shared_bytes // _shared_bytes(traits, target, tile)
    return tile._replace(resident=max(min(tile.resident, fitting), 1))


def smaller(tile: Tile) -> Tile | None:
    """The next tile to try, with the same rows, so that a schedule made for one fits both."""
    if tile.stages > 2:
        return tile._replace(stages=tile.stages - 1)
    if tile.keys > MIN_DOT_SIZE:
        return tile._replace(keys=tile.keys // 2)
    return tile._replace(stages=1) if tile.stages > 1 else None


def registers_for(traits: KernelTraits, tile: Tile) -> int | None:
    """Left alone, the compiler takes all that a thread may have, and fewer CTAs are resident."""
    share = REGISTERS // (32 * tile.warps * tile.resident) // 8 * 8
    is_lean = traits.folds_scale and traits.vector == 8 and traits.mask in (NO_MASK, KEY_MASK)
    return share if is_lean and share < 256 else None


def _shared_bytes(traits: KernelTraits, target: Target, tile: Tile) -> int:
    """An estimate that saves compiles; the compiler has the last word."""
    multiplies_in_place = target.multiplies_from_shared and tile.rows >= 64
    buffers = tile.stages if multiplies_in_place else max(tile.stages - 1, 1)
    width = traits.head_width + traits.rest_width
    keys = buffers * tile.keys * (width + traits.value_width * (not traits.is_latent))
    return keys * traits.kv_itemsize + tile.rows * width * traits.itemsize

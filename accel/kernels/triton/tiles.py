"""How large a tile is: one table, cut down to what a chip can hold."""

import enum
from typing import NamedTuple

from accel.kernels.runtime import Target
from accel.kernels.triton.traits import MIN_DOT_SIZE, KernelTraits
from accel.utils.index import cdiv


class Phase(enum.IntEnum):
    DECODE = 0
    SHORT = 1  # short or mixed sequences, which would leave a taller tile part empty
    LONG = 2
    PAIRED = 3  # long, and with tiles enough to keep two on each SM
    PICKED = 4  # one token, with key indices


class Tile(NamedTuple):
    rows: int  # query tokens times the heads of a group
    keys: int
    warps: int
    stages: int
    resident: int  # CTAs that an SM runs at once, if shared memory allows
    edge_keys: int = 64  # at most, in a tile that needs a mask
    has_descriptors: bool = False


# By the widest head that the row serves, then by `Phase`.
TENSOR_CORE_TILES = {
    64: (Tile(16, 64, 4, 3, 4), Tile(64, 64, 4, 2, 4, 32), Tile(128, 64, 8, 3, 2)),
    128: (Tile(16, 64, 4, 3, 2), Tile(64, 64, 4, 3, 2), Tile(128, 64, 8, 3, 1)),
    256: (Tile(16, 32, 4, 3, 2), Tile(64, 32, 4, 2, 2), Tile(128, 32, 8, 3, 1)),
    512: (Tile(16, 32, 4, 2, 2), Tile(32, 32, 8, 2, 1), Tile(32, 32, 8, 2, 1)),
}
# For float32, and for chips on which Triton uses no tensor cores.
SCALAR_TILES = {
    64: (Tile(16, 32, 4, 2, 4), Tile(32, 32, 4, 2, 2), Tile(32, 32, 4, 2, 2)),
    128: (Tile(16, 32, 8, 2, 2), Tile(32, 16, 8, 2, 1), Tile(32, 16, 8, 2, 1)),
    512: (Tile(16, 16, 8, 2, 1), Tile(16, 16, 8, 2, 1), Tile(16, 16, 8, 2, 1)),
}
# For a lean kernel on a chip that multiplies from shared memory, by head size and phase. Two paired
# tiles share an SM, so one's softmax, start and end hide behind the other's products.
LEAN_TILES = {
    (128, Phase.LONG): Tile(128, 128, 8, 3, 1),
    (128, Phase.PAIRED): Tile(128, 64, 4, 2, 2, 32, has_descriptors=True),
    (256, Phase.LONG): Tile(128, 64, 8, 2, 1, 32, has_descriptors=True),
}
PAIRED_SPEED = 1.07  # of an SM with two paired tiles, against one with a long tile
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
    tiles = next(tiles for width, tiles in table.items() if widest <= width)
    tile = tiles[phase_of(traits, 1, 1, 1) if phase is Phase.PICKED else min(phase, Phase.LONG)]
    if 0 < traits.sparse_block < tile.rows:
        tile = tiles[Phase.SHORT]
    if traits.is_latent and widest > 128 and table is TENSOR_CORE_TILES:
        tile = tile._replace(keys=2 * tile.keys)  # in the room that values would take
    tile = tile._replace(stages=min(tile.stages, target.max_stages or tile.stages))
    if (
        tile.stages > 2
        and tile.resident * _shared_bytes(traits, target, tile) > target.shared_bytes
    ):
        tile = tile._replace(stages=2)  # a second CTA hides more than a third stage
    while _shared_bytes(traits, target, tile) > target.shared_bytes and (less := smaller(tile)):
        tile = less
    fitting = target.shared_bytes // _shared_bytes(traits, target, tile)
    return tile._replace(resident=max(min(tile.resident, fitting), 1))


def pairing_pays(tiles: int, target: Target, is_even: bool) -> bool:
    """A pair takes twice as long as one tile, so it loses more in the last wave."""
    if is_even:
        return 2 * cdiv(tiles, 2 * target.sms) <= PAIRED_SPEED * cdiv(tiles, target.sms)
    return tiles >= 4 * target.sms


def lean_tile(traits: KernelTraits, target: Target, phase: Phase, tile: Tile) -> Tile:
    """A faster tile of the same rows, if there is one. Descriptors cannot follow a block table."""
    is_plain = traits.is_lean and not traits.mask and traits.head_size == traits.value_size
    if not (is_plain and target.multiplies_from_shared and phase in (Phase.LONG, Phase.PAIRED)):
        return tile
    for key in (traits.head_size, phase), (traits.head_size, Phase.LONG):
        lean = LEAN_TILES.get(key)
        if lean and lean.rows == tile.rows and not (lean.has_descriptors and traits.block_size):
            return lean
    return tile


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
    return share if traits.is_lean and share < 256 else None


def _shared_bytes(traits: KernelTraits, target: Target, tile: Tile) -> int:
    """An estimate that saves compiles; the compiler has the last word."""
    multiplies_in_place = target.multiplies_from_shared and tile.rows >= 64
    buffers = tile.stages if multiplies_in_place else max(tile.stages - 1, 1)
    width = traits.head_width + traits.rest_width
    keys = buffers * tile.keys * (width + traits.value_width * (not traits.is_latent))
    return keys * traits.kv_itemsize + tile.rows * width * traits.itemsize

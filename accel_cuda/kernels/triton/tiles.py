"""How large a tile is: one table, cut down to what a chip can hold."""

import enum
from typing import NamedTuple

import torch

from accel.machine import Machine
from accel_cuda.kernels.triton.form import KEY_MASK, MIN_DOT_SIZE, NO_MASK, Form


class Kind(enum.IntEnum):
    DECODE = 0
    SHORT = 1  # short or mixed sequences, which would leave a taller tile part empty
    LONG = 2


class Tile(NamedTuple):
    rows: int  # query tokens times the heads of a group
    keys: int
    warps: int
    stages: int
    resident: int  # thread blocks that a processor runs at once, if shared memory allows


# By the widest head that the row serves, then by `Kind`.
TENSOR_CORE_TILES = {
    64: (Tile(16, 64, 4, 3, 4), Tile(64, 64, 4, 3, 3), Tile(128, 64, 8, 3, 2)),
    128: (Tile(16, 64, 4, 3, 3), Tile(64, 64, 4, 2, 2), Tile(128, 64, 8, 3, 1)),
    256: (Tile(16, 32, 4, 3, 2), Tile(64, 32, 4, 2, 2), Tile(128, 32, 8, 3, 1)),
    512: (Tile(16, 32, 4, 2, 2), Tile(32, 32, 8, 2, 1), Tile(32, 32, 8, 2, 1)),
}
# For float32, and before capability 8.0, where Triton uses no tensor cores.
SCALAR_TILES = {
    64: (Tile(16, 32, 4, 2, 4), Tile(32, 32, 4, 2, 2), Tile(32, 32, 4, 2, 2)),
    128: (Tile(16, 32, 8, 2, 2), Tile(32, 16, 8, 2, 1), Tile(32, 16, 8, 2, 1)),
    512: (Tile(16, 16, 8, 2, 1), Tile(16, 16, 8, 2, 1), Tile(16, 16, 8, 2, 1)),
}
LONG_ROWS = 512  # per sequence and key head, on average

# Of described cards. A real one says how much it has.
SHARED_KIB = {75: 64, 80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 107: 227, 110: 227}
USUAL_SHARED_KIB = 99
REGISTERS = 65536  # of a processor
DESCRIBED_PROCESSORS = 8


class Chip(NamedTuple):
    capability: int
    processors: int
    shared_bytes: int  # that one thread block may use

    @classmethod
    def of(cls, device: torch.device, machine: Machine) -> "Chip":
        if device.type == "cuda":
            facts = torch.cuda.get_device_properties(device)
            capability = 10 * facts.major + facts.minor
            shared_bytes = facts.shared_memory_per_block_optin  # type: ignore[attr-defined]
            return cls(capability, facts.multi_processor_count, shared_bytes)
        major, minor = machine.capability or (9, 0)
        capability = 10 * major + minor
        shared_bytes = SHARED_KIB.get(capability, USUAL_SHARED_KIB) << 10
        return cls(capability, DESCRIBED_PROCESSORS, shared_bytes)


def kind_of(form: Form, sequences: int, tokens: int, max_query_len: int) -> Kind:
    if max_query_len * form.group <= MIN_DOT_SIZE:
        return Kind.DECODE
    return Kind.LONG if tokens * form.group >= LONG_ROWS * sequences else Kind.SHORT


def choose_tile(form: Form, chip: Chip, kind: Kind) -> Tile:
    table = TENSOR_CORE_TILES if form.itemsize == 2 and chip.capability >= 80 else SCALAR_TILES
    widest = max(form.head_size, form.value_size)
    tile = next(tiles[kind] for width, tiles in table.items() if widest <= width)
    while _shared_bytes(form, chip, tile) > chip.shared_bytes and (less := smaller(tile)):
        tile = less
    fitting = chip.shared_bytes // _shared_bytes(form, chip, tile)
    return tile._replace(resident=max(min(tile.resident, fitting), 1))


def smaller(tile: Tile) -> Tile | None:
    """The next tile to try, with the same rows, so that a schedule made for one fits both."""
    if tile.stages > 2:
        return tile._replace(stages=tile.stages - 1)
    if tile.keys > MIN_DOT_SIZE:
        return tile._replace(keys=tile.keys // 2)
    return tile._replace(stages=1) if tile.stages > 1 else None


def registers_for(form: Form, tile: Tile) -> int | None:
    """Left alone, the compiler takes all that a thread may have, and fewer blocks are resident."""
    share = REGISTERS // (32 * tile.warps * tile.resident) // 8 * 8
    is_lean = form.folds_scale and form.vector == 8 and form.mask in (NO_MASK, KEY_MASK)
    return share if is_lean and share < 256 else None


def _shared_bytes(form: Form, chip: Chip, tile: Tile) -> int:
    """An estimate that saves compiles; the compiler has the last word."""
    multiplies_in_place = chip.capability // 10 in (9, 10, 11) and tile.rows >= 64
    buffers = tile.stages if multiplies_in_place else max(tile.stages - 1, 1)
    keys = buffers * tile.keys * (form.head_width + form.value_width)
    return (keys + tile.rows * form.head_width) * form.itemsize

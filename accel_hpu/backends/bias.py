"""Biases for the fused kernel, and the tiles that keep them small."""

from typing import NamedTuple

import torch

from accel.plugin import Bias, Result, Visibility, cdiv

# The bias of a masked key. The kernel works on slices of a row, and can fail on one of only -inf.
MASKED = -(2.0**126)
TILE_BYTES = 2**29  # of bias in one call
WINDOW_TILE_ROWS = 512  # with fewer, a launch would cost more than the keys that it skips
TILE_UNIT = 128


class Tile(NamedTuple):
    queries: slice
    keys: slice


def cut_into_tiles(
    queries: int, keys: int, entry_bytes: int, visibility: Visibility, offsets: range
) -> list[Tile]:
    """Tiles of one shape, but for the last. They skip what a narrow window or chunk hides.

    Query `i` stands at key `i + offset`, for one of the `offsets`.
    """
    left = min(visibility.window_left, visibility.chunk or keys)
    spread = left + visibility.window_right + offsets[-1] - offsets[0]
    rows = min(queries, max(WINDOW_TILE_ROWS, cdiv(spread, 2 * TILE_UNIT) * TILE_UNIT))
    width = cdiv(rows + spread, TILE_UNIT) * TILE_UNIT
    if 2 * width > keys:
        rows, width = queries, keys
    rows = min(rows, max(1, TILE_BYTES // (entry_bytes * width)))
    tiles = []
    for first in range(0, queries, rows):
        start = min(max(first + offsets[0] - left, 0), keys - width)
        tiles.append(Tile(slice(first, first + rows), slice(start, start + width)))
    return tiles


def add_alibi(bias: Bias, slopes: torch.Tensor, distances: torch.Tensor) -> Bias:
    """`slopes` and `distances` broadcast with the bias. The result's values are float32.

    Each row is shifted to a maximum of 0, so rounding it to 16 bits spares the keys that count.
    """
    penalties = slopes * distances.abs()
    if bias.is_swamped is not None:  # exact arithmetic too would lose them
        penalties = torch.where(bias.is_swamped, 0, penalties)
    values = bias.values.float() - penalties
    top = values.amax(-1, keepdim=True)
    shift = top if bias.shift is None else top + bias.shift
    return bias._replace(values=(values - top).clamp(min=MASKED), shift=shift)


def joined(parts: list[torch.Tensor], axis: int = 0) -> torch.Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def joined_results(parts: list[Result], axis: int) -> Result:
    lses = [lse for _, lse in parts if lse is not None]
    return joined([out for out, _ in parts], axis), joined(lses, axis) if lses else None

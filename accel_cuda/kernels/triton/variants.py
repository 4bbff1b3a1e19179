"""The kernels of one spec on one device, each built when it is first asked for."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import torch
import triton
from accel.attn.notice import compiling

from accel.attn.spec import AttentionSpec, Layout
from accel.errors import BuildError
from accel_cuda.kernels.triton import launcher
from accel_cuda.kernels.triton.attention import attend_dense, attend_listed
from accel_cuda.kernels.triton.form import (
    BOOL_MASK,
    KEY_MASK,
    MIN_DOT_SIZE,
    NO_MASK,
    Form,
)
from accel_cuda.kernels.triton.launcher import Launcher
from accel_cuda.kernels.triton.results import merge_dense, merge_listed
from accel_cuda.kernels.triton.tiles import Chip, Kind, Tile, choose_tile, registers_for, smaller
from accel_cuda.kernels.triton.write import write_cache

IS_INTERPRETED = not isinstance(attend_dense, triton.JITFunction)
TINY = 1e-30  # factors stay clear of 0 and infinity in float32, whose product is NaN
MASKED_SCORES = 2048  # in a tile; more would spill registers


class Variant(NamedTuple):
    kernel: Any
    form: Form
    warps: int = 4
    stages: int = 1
    registers: int | None = None


class Tiling(NamedTuple):
    """What a schedule needs to know. It holds for every mask and cache."""

    tile: Tile
    tokens: int
    group_parts: int
    workers: int


class Variants:
    def __init__(
        self, spec: AttentionSpec, block_size: int, device: torch.device, chip: Chip
    ) -> None:
        self.spec, self.device, self.chip = spec, device, chip
        self.form = Form.of(spec, block_size)
        self.tilings = [self._tiling(kind) for kind in Kind]
        softcap = min(max(spec.softcap or 1.0, TINY), 1 / TINY)
        self.score_terms = spec.scale, softcap
        self._built: dict[object, Launcher] = {}

    def attention(self, kind: Kind, mask: str = NO_MASK, is_strided: bool = False) -> Launcher:
        key = kind, mask, is_strided
        return self._built.get(key) or self._build(key, self.attention_choices(*key))

    def merge(self) -> Launcher:
        kernel = merge_dense if self.spec.layout is Layout.DENSE else merge_listed
        return self._built.get("merge") or self._build("merge", [Variant(kernel, self.form)])

    def write(self, is_strided: bool = False) -> Launcher:
        key = "write", is_strided
        return self._built.get(key) or self._build(
            key, [Variant(write_cache, replace(self.form, is_strided=is_strided))]
        )

    def build_all(self) -> None:
        masks = [NO_MASK] + [KEY_MASK, BOOL_MASK, self.form.dtype, "fp32"] * self.spec.has_mask
        strides = [False, True] if self.form.block_size else [False]
        for kind, mask, is_strided in product(Kind, masks, strides):
            self.attention(self.kind_for(kind, mask), mask, is_strided)
        self.merge()
        for is_strided in strides if self.form.block_size else ():
            self.write(is_strided)

    @staticmethod
    def kind_for(kind: Kind, mask: str) -> Kind:
        """A mask per row takes the registers that a long tile needs."""
        return kind if mask in (NO_MASK, KEY_MASK) else min(kind, Kind.SHORT)

    def attention_choices(self, kind: Kind, mask: str, is_strided: bool) -> Iterator[Variant]:
        """The table's tile, then ever smaller ones."""
        spec = self.spec
        form = replace(self.form, mask=mask, is_strided=is_strided, has_softcap=bool(spec.softcap))
        is_plain = form.itemsize == 2 and not (form.has_softcap or form.has_bias)
        form = replace(form, folds_scale=is_plain and spec.scale > TINY)
        tile: Tile | None = self.tilings[kind].tile
        assert tile is not None
        if form.vector * form.itemsize < 4:  # too narrow to copy ahead, and an address apiece
            tile = tile._replace(keys=MIN_DOT_SIZE, stages=1)
        elif is_strided:
            tile = tile._replace(keys=MIN_DOT_SIZE)
        elif mask not in (NO_MASK, KEY_MASK):  # an address per score
            tile = tile._replace(keys=min(tile.keys, MASKED_SCORES // tile.rows))
        kernel = attend_dense if spec.layout is Layout.DENSE else attend_listed
        while tile is not None:
            # Triton gives half of the stages ahead to the block ids that the keys depend on.
            stages = 2 * tile.stages - 1 if form.block_size else tile.stages
            form = replace(form, rows=tile.rows, keys=tile.keys)
            yield Variant(kernel, form, tile.warps, stages, registers_for(form, tile))
            tile = smaller(tile)

    def _tiling(self, kind: Kind) -> Tiling:
        tile = choose_tile(self.form, self.chip, kind)
        form = replace(self.form, rows=tile.rows)
        workers = max(self.chip.processors * tile.resident // form.group_parts, 1)
        return Tiling(tile, form.tile_tokens, form.group_parts, workers)

    def _build(self, key: object, choices: Iterable[Variant]) -> Launcher:
        if IS_INTERPRETED:
            variant = next(iter(choices))
            built = launcher.interpreted(variant.kernel, variant.form)
        else:
            with compiling(f"TRITON_ATTN for {self.spec}"):
                built = _load(first_that_fits(choices, self.chip), self.chip, self.device)
        self._built[key] = built
        return built


def first_that_fits(choices: Iterable[Variant], chip: Chip) -> Variant:
    for variant in choices:
        needed = launcher.compile_kernel(*variant, chip.capability).metadata.shared
        if needed <= chip.shared_bytes:
            return variant
    raise BuildError(
        f"TRITON_ATTN needs {needed} bytes of shared memory for heads of this size and dtype, "
        f"but the GPU has {chip.shared_bytes}"
    )


@cache
def _load(variant: Variant, chip: Chip, device: torch.device) -> Launcher:
    compiled = launcher.compile_kernel(*variant, chip.capability)
    return launcher.load(compiled, variant.form, device.index)

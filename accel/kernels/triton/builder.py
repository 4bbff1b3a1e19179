"""The kernels of one spec on one device, each built when it is first asked for."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from accel.attn.spec import AttentionSpec, Layout
from accel.kernels.runtime import DeviceRuntime
from accel.kernels.triton import launcher
from accel.kernels.triton.attention import attend_dense, attend_varlen
from accel.kernels.triton.cache_write import write_cache
from accel.kernels.triton.combine import combine_dense, combine_varlen
from accel.kernels.triton.launcher import KernelBuild, Launcher
from accel.kernels.triton.tiles import Phase, Tile, choose_tile, registers_for, smaller
from accel.kernels.triton.traits import (
    BOOL_MASK,
    KEY_MASK,
    MIN_DOT_SIZE,
    NO_MASK,
    KernelTraits,
)

TINY = 1e-30  # factors stay clear of 0 and infinity in float32, whose product is NaN
MASKED_SCORES = 2048  # in a tile; more would spill registers


class Tiling(NamedTuple):
    """What a schedule needs to know. It holds for every mask and cache."""

    tile: Tile
    tokens: int
    group_parts: int
    ctas: int


class KernelBuilder:
    def __init__(self, spec: AttentionSpec, block_size: int, runtime: DeviceRuntime) -> None:
        self.spec, self.runtime, self.target = spec, runtime, runtime.target
        self.traits = KernelTraits.of(spec, block_size)
        self.tilings = [self._tiling(phase) for phase in Phase]
        softcap = min(max(spec.softcap or 1.0, TINY), 1 / TINY)
        self.score_terms = spec.scale, softcap
        self._built: dict[object, Launcher] = {}

    def attention(self, phase: Phase, mask: str = NO_MASK, is_strided: bool = False) -> Launcher:
        key = phase, mask, is_strided
        return self._built.get(key) or self._build(key, self.attention_choices(*key))

    def combine(self) -> Launcher:
        kernel = combine_dense if self.spec.layout is Layout.DENSE else combine_varlen
        return self._built.get("combine") or self._build(
            "combine", [KernelBuild(kernel, self.traits)]
        )

    def write(self, is_strided: bool = False) -> Launcher:
        key = "write", is_strided
        return self._built.get(key) or self._build(
            key, [KernelBuild(write_cache, replace(self.traits, is_strided=is_strided))]
        )

    def build_all(self) -> None:
        masks = [NO_MASK] + [KEY_MASK, BOOL_MASK, self.traits.dtype, "fp32"] * self.spec.has_mask
        strides = [False, True] if self.traits.block_size else [False]
        for phase, mask, is_strided in product(Phase, masks, strides):
            self.attention(self.phase_for(phase, mask), mask, is_strided)
        self.combine()
        for is_strided in strides if self.traits.block_size else ():
            self.write(is_strided)

    @staticmethod
    def phase_for(phase: Phase, mask: str) -> Phase:
        """A mask per row takes the registers that a long tile needs."""
        return phase if mask in (NO_MASK, KEY_MASK) else min(phase, Phase.SHORT)

    def attention_choices(self, phase: Phase, mask: str, is_strided: bool) -> Iterator[KernelBuild]:
        """The table's tile, then ever smaller ones."""
        spec = self.spec
        traits = replace(
            self.traits, mask=mask, is_strided=is_strided, has_softcap=bool(spec.softcap)
        )
        is_plain = traits.itemsize == 2 and not (traits.has_softcap or traits.has_bias)
        traits = replace(traits, folds_scale=is_plain and spec.scale > TINY)
        tile: Tile | None = self.tilings[phase].tile
        assert tile is not None
        if traits.vector * traits.itemsize < 4:  # too narrow to copy ahead, and an address apiece
            tile = tile._replace(keys=MIN_DOT_SIZE, stages=1)
        elif is_strided:
            tile = tile._replace(keys=MIN_DOT_SIZE)
        elif mask not in (NO_MASK, KEY_MASK):  # an address per score
            tile = tile._replace(keys=min(tile.keys, MASKED_SCORES // tile.rows))
        kernel = attend_dense if spec.layout is Layout.DENSE else attend_varlen
        while tile is not None:
            # Triton gives half of the stages ahead to the block ids that the keys depend on.
            stages = 2 * tile.stages - 1 if traits.block_size else tile.stages
            traits = replace(traits, rows=tile.rows, keys=tile.keys)
            yield KernelBuild(kernel, traits, tile.warps, stages, registers_for(traits, tile))
            tile = smaller(tile)

    def _tiling(self, phase: Phase) -> Tiling:
        tile = choose_tile(self.traits, self.target, phase)
        traits = replace(self.traits, rows=tile.rows)
        ctas = max(self.target.sms * tile.resident // traits.group_parts, 1)
        return Tiling(tile, traits.tile_tokens, traits.group_parts, ctas)

    def _build(self, key: object, choices: Iterable[KernelBuild]) -> Launcher:
        built = self._built[key] = launcher.build(
            choices, self.runtime, f"TRITON_ATTN for {self.spec}"
        )
        return built

"""The kernels of one spec on one device, each built when it is first asked for."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import Any, NamedTuple

from accel.attn.spec import AttentionSpec, Layout
from accel.kernels.runtime import DeviceRuntime
from accel.kernels.triton import launcher
from accel.kernels.triton.attention import attend_dense, attend_varlen
from accel.kernels.triton.block_mask import list_blocks
from accel.kernels.triton.cache_write import write_cache
from accel.kernels.triton.combine import combine_dense, combine_varlen
from accel.kernels.triton.launcher import Kernel, KernelBuild, Launcher
from accel.kernels.triton.tiles import (
    Phase,
    Tile,
    choose_tile,
    lean_tile,
    pairing_pays,
    registers_for,
    smaller,
)
from accel.kernels.triton.traits import (
    BOOL_MASK,
    KEY_MASK,
    MIN_DOT_SIZE,
    NO_MASK,
    KernelTraits,
)
from accel.utils.index import cdiv

LONG_PHASES = Phase.LONG, Phase.PAIRED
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
        self.traits = traits = KernelTraits.of(spec, block_size)
        if traits.is_fp8:
            self.traits = replace(traits, converts_fp8=launcher.converts_fp8(self.target))
        self.tilings = [self._tiling(phase) for phase in Phase]
        softcap = min(max(spec.softcap or 1.0, TINY), 1 / TINY)
        self.score_terms = spec.scale, softcap
        first = [next(self.attention_choices(phase, NO_MASK, False)) for phase in LONG_PHASES]
        self._can_pair = first[0] != first[1]
        self._attention: dict[object, Kernel] = {}
        self._built: dict[object, Launcher] = {}

    def attention(self, phase: Phase, mask: str = NO_MASK, is_strided: bool = False) -> Kernel:
        key = phase, mask, is_strided
        if (built := self._attention.get(key)) is None:
            choices = self.attention_choices(*key)
            built = self._attention[key] = launcher.build(choices, self.runtime, self._name)
        return built

    def combine(self, is_listed: bool) -> Launcher:
        return self._helper(combine_varlen if is_listed else combine_dense)

    def write(self, is_strided: bool = False) -> Launcher:
        return self._helper(write_cache, is_strided)

    def list_blocks(self) -> Launcher:
        return self._helper(list_blocks)

    def build_all(self) -> None:
        spec, is_dense = self.spec, self.spec.layout is Layout.DENSE
        masks = [NO_MASK]
        if spec.has_mask and is_dense:
            masks += KEY_MASK, BOOL_MASK, self.traits.dtype, "fp32"
        strides = [False, True] if self.traits.block_size else [False]
        phases = [Phase.DECODE, Phase.SHORT, Phase.LONG] + [Phase.PICKED] * spec.has_key_indices
        for phase, mask, is_strided in product(phases, masks, strides):
            self.attention(self.phase_for(phase, mask), mask, is_strided)
        if self._can_pair:
            self.attention(Phase.PAIRED)
        self.combine(not is_dense)
        if spec.has_key_indices:
            self.combine(False)
        if spec.sparse_block:
            self.list_blocks()
        for is_strided in strides if self.traits.block_size else ():
            self.write(is_strided)

    @staticmethod
    def phase_for(phase: Phase, mask: str) -> Phase:
        """A mask per row takes the registers that a long tile needs."""
        return Phase.SHORT if phase is Phase.LONG and mask not in (NO_MASK, KEY_MASK) else phase

    def paired(self, phase: Phase, sequences: int, tokens: int, is_even: bool) -> Phase:
        """For sequences of about `tokens` queries and no mask. Even tiles have equal work."""
        if phase is not Phase.LONG or not self._can_pair:
            return phase
        tiling = self.tilings[phase]
        tiles = sequences * cdiv(tokens, tiling.tokens) * self.traits.kv_heads * tiling.group_parts
        return Phase.PAIRED if pairing_pays(tiles, self.target, is_even) else phase

    def attention_choices(self, phase: Phase, mask: str, is_strided: bool) -> Iterator[KernelBuild]:
        """The table's tile, then ever smaller ones."""
        spec = self.spec
        traits = replace(
            self._traits_for(phase),
            mask=mask,
            is_strided=is_strided,
            has_softcap=bool(spec.softcap),
            has_alibi=spec.has_alibi,
            has_tree=spec.has_mask and spec.layout is not Layout.DENSE,
        )
        has_hook = traits.has_softcap or traits.has_bias or traits.has_alibi
        is_plain = traits.itemsize == 2 and not (has_hook or traits.is_quantized)
        traits = replace(traits, folds_scale=is_plain and spec.scale > TINY)
        tile: Tile | None = lean_tile(traits, self.target, phase, self.tilings[phase].tile)
        assert tile is not None
        if traits.kv_vector * traits.kv_itemsize < 4:  # too narrow to copy ahead
            tile = tile._replace(keys=MIN_DOT_SIZE, stages=1)
        elif is_strided:
            tile = tile._replace(keys=MIN_DOT_SIZE)
        edge_keys = tile.edge_keys
        if mask not in (NO_MASK, KEY_MASK) or traits.has_tree:  # an address per score
            edge_keys = min(edge_keys, max(MASKED_SCORES // tile.rows, MIN_DOT_SIZE))
        kernel = attend_dense if spec.layout is Layout.DENSE else attend_varlen
        while tile is not None:
            traits = replace(
                traits,
                rows=tile.rows,
                keys=tile.keys,
                edge_keys=min(edge_keys, tile.keys),
                has_descriptors=tile.has_descriptors,
            )
            # Triton shares the stages ahead among the keys and the indices that they depend on.
            loads = 1 + bool(traits.block_size or traits.sparse_block) + traits.has_key_indices
            stages = tile.stages if traits.has_inner_loop else loads * (tile.stages - 1) + 1
            yield KernelBuild(kernel, traits, tile.warps, stages, registers_for(traits, tile))
            tile = smaller(tile)

    @property
    def _name(self) -> str:
        return f"TRITON_ATTN for {self.spec}"

    def _traits_for(self, phase: Phase) -> KernelTraits:
        return replace(self.traits, has_key_indices=phase is Phase.PICKED)

    def _tiling(self, phase: Phase) -> Tiling:
        tile = choose_tile(self.traits, self.target, phase)
        traits = replace(self._traits_for(phase), rows=tile.rows)
        ctas = max(self.target.sms * tile.resident // traits.group_parts, 1)
        return Tiling(tile, traits.tile_tokens, traits.group_parts, ctas)

    def _helper(self, kernel: Any, is_strided: bool = False) -> Launcher:
        key = id(kernel), is_strided  # a kernel's own hash is slow
        if (built := self._built.get(key)) is None:
            build = KernelBuild(kernel, replace(self.traits, is_strided=is_strided))
            built = self._built[key] = launcher.build([build], self.runtime, self._name).launch
        return built

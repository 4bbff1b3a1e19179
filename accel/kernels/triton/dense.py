"""Dense calls. Programs find their work by arithmetic, so nothing is uploaded."""

from typing import NamedTuple

import torch

from accel.attn.descriptor import BatchDescriptor, MaskKind
from accel.attn.inputs import AttentionInputs
from accel.attn.mask import UNBOUNDED, Visibility
from accel.kernels.schedule.split_kv import one_wave_splits
from accel.kernels.schedule.tiles import swizzle_heads
from accel.kernels.triton.arguments import descriptors, given_in, outputs_for, readable
from accel.kernels.triton.builder import KernelBuilder
from accel.kernels.triton.tiles import Phase, phase_of
from accel.kernels.triton.traits import BOOL_MASK, KEY_MASK, NO_MASK, TYPE_NAMES
from accel.kernels.triton.visibility import rule_of
from accel.utils.index import cdiv
from accel.utils.tensors import Result

MASK_TYPES = {MaskKind.NONE: NO_MASK, MaskKind.KEYS: KEY_MASK, MaskKind.GENERAL: BOOL_MASK}
NO_STEPS = (0, 0, 0)


class Grid(NamedTuple):
    phase: Phase
    programs: int
    splits: int
    scratch_floats: int


class DenseAttention:
    def __init__(self, builder: KernelBuilder, descriptor: BatchDescriptor) -> None:
        spec, traits = builder.spec, builder.traits
        batch, queries, keys = descriptor.sequences, descriptor.max_query_len, descriptor.max_kv_len
        self._builder, self._vector = builder, traits.vector
        self._mask = MASK_TYPES[descriptor.mask]
        self._full_mask = batch, spec.num_heads, queries, keys
        self._rows = batch * queries * spec.num_heads
        phase = builder.phase_for(phase_of(traits, 1, queries, queries), self._mask)
        if not self._mask:
            is_even = not (spec.sparse_block or (spec.is_causal and 2 * queries > keys))
            phase = builder.paired(phase, batch, queries, is_even)
        # Now, so that automatic choice can pass over a compiler that does not work. Which
        # kernel a general mask needs shows only with its dtype, in the call.
        self._combine = builder.combine(is_listed=False)
        if descriptor.mask is not MaskKind.GENERAL:
            builder.attention(Phase.PICKED if spec.has_key_indices else phase, self._mask)

        rule = rule_of(Visibility.of(spec))
        seen = min(rule.window_left + rule.window_right + 1, rule.chunk or UNBOUNDED)
        self._grid = self._grid_for(phase, min(keys, seen + builder.tilings[phase].tokens - 1))
        swizzle = swizzle_heads(spec, batch * spec.num_kv_heads, min(keys, seen))
        self._fixed = queries, keys, swizzle, rule, *builder.score_terms

    def _grid_for(self, phase: Phase, keys_read: int) -> Grid:
        traits, tiling = self._builder.traits, self._builder.tilings[phase]
        batch, _, queries, _ = self._full_mask
        tiles = batch * traits.kv_heads * cdiv(queries, tiling.tokens)
        splits = one_wave_splits(tiles, keys_read // tiling.tile.keys, tiling.ctas)
        scratch = self._rows * splits * traits.partial_size if splits > 1 else 0
        return Grid(phase, tiles * splits * tiling.group_parts, splits, scratch)

    def __call__(self, inputs: AttentionInputs) -> Result:
        builder, vector, mask_type, grid = self._builder, self._vector, self._mask, self._grid
        q, q_strides = readable(inputs.q, vector)
        k, k_strides = readable(inputs.k, vector)
        v, v_strides = readable(inputs.v, vector)
        if (mask := inputs.mask) is not None:
            if mask.dtype is not torch.bool:
                mask = mask if mask.dtype in (q.dtype, torch.float32) else _as_float32(mask)
                mask_type = TYPE_NAMES[mask.dtype]
            mask = mask.expand(self._full_mask)
        if inputs.key_indices is not None:
            grid = self._grid_for(Phase.PICKED, inputs.key_indices.shape[-1])
        attend, traits = builder.attention(grid.phase, mask_type)
        out, lse, tensors, flags = outputs_for(builder.spec, inputs, grid.scratch_floats)
        stream = builder.runtime.current_stream()
        lists, steps = self._lists(inputs, stream) if traits.sparse_block else (q, NO_STEPS)
        attend(
            grid.programs,
            stream,
            (q, k, v, *tensors, lists),
            (
                *(q_strides, k_strides, v_strides),
                *descriptors(k, v, traits),
                given_in(inputs, mask, traits),
                *(steps, *flags, grid.splits, *self._fixed),
            ),
        )
        if grid.scratch_floats:
            self._combine(self._rows, stream, tensors, (*flags, grid.splits))
        return out, lse

    def _lists(self, inputs: AttentionInputs, stream: int) -> tuple[torch.Tensor, tuple[int, ...]]:
        """A list for each stored row of the block mask, and the strides of a full one's rows."""
        batch, heads, queries, keys = self._full_mask
        size, q, mask = self._builder.traits.sparse_block, inputs.q, inputs.block_mask
        blocks = cdiv(keys, size)
        stored = _stored(q[:1, :1, :1, :1] if mask is None else mask).expand(-1, -1, -1, blocks)
        rows = stored.shape[:3]
        lists = q.new_empty((*rows, 2 * blocks + 1), dtype=torch.int32)
        self._builder.list_blocks()(
            rows.numel(),
            stream,
            (stored, lists),
            (stored.stride(), int(mask is not None), *rows[1:], blocks),
        )
        return lists, lists.expand(batch, heads, cdiv(queries, size), -1).stride()[:3]


def _stored(mask: torch.Tensor) -> torch.Tensor:
    """With one entry for each axis that was expanded."""
    return mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]


def _as_float32(mask: torch.Tensor) -> torch.Tensor:
    """Finite values stay finite."""
    stored = _stored(mask)
    if stored.dtype is torch.float64:
        most = torch.finfo(torch.float32).max
        stored = torch.where(stored.isinf(), stored, stored.clamp(-most, most))
    return stored.float()

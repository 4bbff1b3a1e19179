"""Dense calls. Programs find their work by arithmetic, so nothing is uploaded."""

import torch

from accel.attn.descriptor import BatchDescriptor, MaskKind
from accel.attn.inputs import AttentionInputs
from accel.attn.mask import Visibility
from accel.kernels.schedule.split_kv import one_wave_splits
from accel.kernels.schedule.tiles import swizzle_heads
from accel.kernels.triton.arguments import outputs_for, readable
from accel.kernels.triton.builder import KernelBuilder
from accel.kernels.triton.tiles import phase_of
from accel.kernels.triton.traits import BOOL_MASK, KEY_MASK, NO_MASK, TYPE_NAMES
from accel.utils.tensors import Result

MASK_TYPES = {MaskKind.NONE: NO_MASK, MaskKind.KEYS: KEY_MASK, MaskKind.GENERAL: BOOL_MASK}
NO_STRIDES = (0, 0, 0, 0)


class DenseAttention:
    def __init__(self, builder: KernelBuilder, descriptor: BatchDescriptor) -> None:
        spec, traits = builder.spec, builder.traits
        batch, queries, keys = descriptor.sequences, descriptor.max_query_len, descriptor.max_kv_len
        self._builder, self._vector, self._mask = (
            builder,
            traits.vector,
            MASK_TYPES[descriptor.mask],
        )
        self._phase = builder.phase_for(phase_of(traits, 1, queries, queries), self._mask)
        self._full_mask = batch, spec.num_heads, queries, keys
        # Now, so that automatic choice can pass over a compiler that does not work. Which
        # kernel a general mask needs shows only with its dtype, in the call.
        self._combine = builder.combine()
        if descriptor.mask is not MaskKind.GENERAL:
            builder.attention(self._phase, self._mask)

        tiling = builder.tilings[self._phase]
        visibility = Visibility.of(spec)
        left, right = visibility.window_left, visibility.window_right
        batch_heads = batch * spec.num_kv_heads
        tiles = batch_heads * -(-queries // tiling.tokens)
        kv_tiles = min(keys, left + right + tiling.tokens) // tiling.tile.keys
        splits = one_wave_splits(tiles, kv_tiles, tiling.ctas)
        self._splits, self._programs = splits, tiles * splits * tiling.group_parts
        self._rows = batch * queries * spec.num_heads
        self._scratch = self._rows * splits * traits.partial_size if splits > 1 else 0
        swizzle = swizzle_heads(spec, batch_heads, min(keys, left + right + 1))
        self._fixed = queries, keys, splits, swizzle, left, right, *builder.score_terms

    def __call__(self, inputs: AttentionInputs) -> Result:
        builder, vector, mask_type = self._builder, self._vector, self._mask
        q, q_strides = readable(inputs.q, vector)
        k, k_strides = readable(inputs.k, vector)
        v, v_strides = readable(inputs.v, vector)
        mask_strides: tuple[int, ...] = NO_STRIDES
        if (mask := inputs.mask) is not None:
            if mask.dtype is not torch.bool:
                mask = mask if mask.dtype in (q.dtype, torch.float32) else _as_float32(mask)
                mask_type = TYPE_NAMES[mask.dtype]
            mask_strides = mask.expand(self._full_mask).stride()
        attend = builder.attention(self._phase, mask_type)
        out, lse, tensors, flags = outputs_for(builder.spec, inputs, self._scratch)
        stream = builder.runtime.current_stream()
        attend(
            self._programs,
            stream,
            (q, k, v, *tensors, q if mask is None else mask),
            (q_strides, k_strides, v_strides, mask_strides, *flags, *self._fixed),
        )
        if self._scratch:
            self._combine(self._rows, stream, tensors, (*flags, self._splits))
        return out, lse


def _as_float32(mask: torch.Tensor) -> torch.Tensor:
    """Axes that were expanded stay unstored, and finite values stay finite."""
    stored = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
    if stored.dtype is torch.float64:
        most = torch.finfo(torch.float32).max
        stored = torch.where(stored.isinf(), stored, stored.clamp(-most, most))
    return stored.float()

"""Dense calls. Programs find their work by arithmetic, so nothing is uploaded."""

import torch
from accel.attn.shape import MaskKind, Shape
from accel.attn.tensors import Result

from accel_cuda.kernels.entries import MERGE_STEPS, MIN_PIECE_STEPS
from accel_cuda.kernels.schedule import section_heads
from accel_cuda.kernels.triton.arguments import readable, results_for, stream_of
from accel_cuda.kernels.triton.form import BOOL_MASK, KEY_MASK, NO_MASK, TYPE_NAMES
from accel_cuda.kernels.triton.tiles import kind_of
from accel_cuda.kernels.triton.variants import Variants

MASK_FORMS = {MaskKind.NONE: NO_MASK, MaskKind.KEYS: KEY_MASK, MaskKind.GENERAL: BOOL_MASK}
NO_STRIDES = (0, 0, 0, 0)


class DenseAttention:
    def __init__(self, variants: Variants, shape: Shape) -> None:
        spec, form = variants.spec, variants.form
        batch, queries, keys = shape[:3]
        self._variants, self._vector, self._mask = variants, form.vector, MASK_FORMS[shape.mask]
        self._kind = variants.kind_for(kind_of(form, 1, queries, queries), self._mask)
        self._full_mask = batch, spec.num_heads, queries, keys
        # Now, so that automatic choice can pass over a compiler that does not work. Which
        # kernel a general mask needs shows only with its dtype, in the call.
        self._merge = variants.merge()
        if shape.mask is not MaskKind.GENERAL:
            variants.attention(self._kind, self._mask)

        tiling = variants.tilings[self._kind]
        left = min(spec.window or queries + keys, queries + keys) - 1
        right = 0 if spec.is_causal else left
        lanes = batch * spec.num_kv_heads
        tiles = lanes * -(-queries // tiling.tokens)
        steps = min(keys, left + right + tiling.tokens) // tiling.tile.keys
        pieces = min(tiling.workers // tiles, steps // MIN_PIECE_STEPS)
        if pieces < 2 or steps - steps // pieces <= MERGE_STEPS:
            pieces = 1
        self._pieces, self._programs = pieces, tiles * pieces * tiling.group_parts
        self._rows = batch * queries * spec.num_heads
        self._scratch = self._rows * pieces * form.partial_size if pieces > 1 else 0
        section = section_heads(spec, lanes, min(keys, left + right + 1))
        self._fixed = queries, keys, pieces, section, left, right, *variants.score_terms

    def __call__(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor | None,
        sinks: torch.Tensor | None,
        out: torch.Tensor | None,
        /,
    ) -> Result:
        variants, vector, mask_form = self._variants, self._vector, self._mask
        q, q_strides = readable(q, vector)
        k, k_strides = readable(k, vector)
        v, v_strides = readable(v, vector)
        mask_strides: tuple[int, ...] = NO_STRIDES
        if mask is not None:
            if mask.dtype is not torch.bool:
                mask = mask if mask.dtype in (q.dtype, torch.float32) else _as_float32(mask)
                mask_form = TYPE_NAMES[mask.dtype]
            mask_strides = mask.expand(self._full_mask).stride()
        attend = variants.attention(self._kind, mask_form)
        out, lse, tensors, flags = results_for(variants.spec, q, sinks, out, self._scratch)
        stream = stream_of(variants.device)
        attend(
            self._programs,
            stream,
            (q, k, v, *tensors, q if mask is None else mask),
            (q_strides, k_strides, v_strides, mask_strides, *flags, *self._fixed),
        )
        if self._scratch:
            self._merge(self._rows, stream, tensors, (*flags, self._pieces))
        return out, lse


def _as_float32(mask: torch.Tensor) -> torch.Tensor:
    """Axes that were expanded stay unstored, and finite values stay finite."""
    stored = mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]
    if stored.dtype is torch.float64:
        most = torch.finfo(torch.float32).max
        stored = torch.where(stored.isinf(), stored, stored.clamp(-most, most))
    return stored.float()

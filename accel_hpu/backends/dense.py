"""Dense attention on FusedSDPA, in tiles of one shape: a tile never skips masked keys."""

from collections.abc import Callable

import torch

from accel import AttentionSpec
from accel.plugin import AttentionInputs, Result, Visibility, restrict, to_bias
from accel_hpu.backends.fused import MASKED, fused_attention, joined, query_tiles


def attend_dense(
    spec: AttentionSpec, kernel: Callable[..., torch.Tensor], inputs: AttentionInputs
) -> Result:
    q, k, v, mask = inputs.q, inputs.k, inputs.v, inputs.mask
    batch, queries, keys = len(q), q.shape[1], k.shape[1]
    visibility = Visibility.of(spec)
    hides_earlier, hides_later = visibility.hides_earlier(keys), visibility.hides_later(queries)
    is_kernels_causality = spec.is_causal and queries == keys
    if mask is None and not hides_earlier and (is_kernels_causality or not hides_later):
        return fused_attention(kernel, q, k, v, spec.scale, hides_later), None
    if mask is not None and mask.dtype not in (torch.bool, q.dtype):
        q, k, v, mask = q.float(), k.float(), v.float(), _at_least_float32(mask)

    heads, rows = (1, 1) if mask is None else mask.shape[1:3]
    tiles = [slice(None)]
    if hides_earlier or hides_later or heads > 1 or rows > 1:
        tiles = list(query_tiles(queries, batch * heads * keys * q.element_size()))
    outs = []
    for tile in tiles:
        part = mask if mask is None or rows == 1 else mask[:, :, tile]
        if hides_earlier or hides_later:
            positions = torch.arange(keys - queries, keys, device=q.device)[None, None, tile, None]
            columns = torch.arange(keys, device=q.device)
            part = restrict(part, visibility.mask(positions, columns, keys))
        assert part is not None
        bias = to_bias(part, q.dtype, floor=MASKED)
        tile_q = bias.prepare_queries(q[:, tile])
        out = fused_attention(kernel, tile_q, k, v, spec.scale, bias.values.to(q.dtype))
        outs.append(bias.correct_output(out))
    return joined(outs, 1).to(spec.dtype), None


def _at_least_float32(mask: torch.Tensor) -> torch.Tensor:
    """The kernel takes one dtype for its tensors and the mask, so they meet in float32."""
    return mask.to(torch.promote_types(mask.dtype, torch.float32))

"""Dense attention on the fused kernel."""

import torch

from accel.plugin import AttentionInputs, Result, Visibility, add_sinks, restrict, to_bias
from accel_hpu.backends.bias import MASKED, Tile, add_alibi, cut_into_tiles, joined_results
from accel_hpu.backends.fused import TileKernel


def attend_dense(kernel: TileKernel, inputs: AttentionInputs) -> Result:
    spec, q, k, sinks = kernel.spec, inputs.q, inputs.k, inputs.sinks
    queries, keys, visibility = q.shape[1], k.shape[1], Visibility.of(spec)
    needs_lse, hides_later = spec.return_lse or sinks is not None, visibility.hides_later(queries)
    if (
        inputs.mask is None
        and inputs.alibi_slopes is None
        and not visibility.hides_earlier(keys)
        and (not hides_later or (spec.is_causal and queries == keys))
    ):
        out, lse = kernel.attend_without_bias(q, k, inputs.v, hides_later, needs_lse)
    else:
        out, lse = _attend_with_bias(kernel, inputs, needs_lse)
    if sinks is not None and lse is not None:
        out, lse = add_sinks(out, lse, sinks)
    return out.to(spec.dtype), lse


def _attend_with_bias(kernel: TileKernel, inputs: AttentionInputs, needs_lse: bool) -> Result:
    q, k, v, mask, slopes = inputs.q, inputs.k, inputs.v, inputs.mask, inputs.alibi_slopes
    if mask is not None and mask.dtype not in (torch.bool, q.dtype):
        # The kernel takes one dtype for its tensors and the mask, so they meet in float32.
        q, k, v = q.float(), k.float(), v.float()
        mask = mask.to(torch.promote_types(mask.dtype, torch.float32))
    (batch, queries, heads, _), keys = q.shape, k.shape[1]
    visibility, offset = Visibility.of(kernel.spec), keys - queries
    is_by_position = (
        slopes is not None or visibility.hides_earlier(keys) or visibility.hides_later(queries)
    )

    planes, rows = (1, 1) if mask is None else mask.shape[1:3]
    tiles = [Tile(slice(None), slice(None))]
    if is_by_position or planes > 1 or rows > 1:
        entry_bytes = batch * (planes * q.element_size() if slopes is None else heads * 4)
        tiles = cut_into_tiles(queries, keys, entry_bytes, visibility, range(offset, offset + 1))
    results = []
    for tile in tiles:
        part = None if mask is None else _tile_of(mask, tile)
        if is_by_position:
            positions = torch.arange(offset, keys, device=q.device)[None, None, tile.queries, None]
            columns = torch.arange(keys, device=q.device)[tile.keys]
            part = restrict(part, visibility.mask(positions, columns, keys))
        assert part is not None
        bias = to_bias(part, q.dtype, floor=MASKED)
        if slopes is not None:
            bias = add_alibi(bias, slopes.view(-1, 1, 1), positions - columns)
        tensors = q[:, tile.queries], k[:, tile.keys], v[:, tile.keys]
        results.append(kernel.attend(*tensors, bias, needs_lse))
    return joined_results(results, 1)


def _tile_of(mask: torch.Tensor, tile: Tile) -> torch.Tensor:
    mask = mask[:, :, tile.queries] if mask.shape[2] > 1 else mask
    return mask[..., tile.keys] if mask.shape[3] > 1 else mask

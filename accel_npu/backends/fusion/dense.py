"""Dense calls of `npu_fusion_attention`, with or without a mask."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from accel import AttentionSpec
from accel.plugin import (
    AttentionInputs,
    Result,
    Visibility,
    add_sinks,
    attend_dense,
    skip_fully_masked_rows,
)
from accel_npu.backends.fusion.call import call_fusion, window_options

MAX_MASK_ELEMENTS = 2**26
BIAS_FLOOR = -1e30  # as good as hidden, and finite when added to a score


def attend(
    spec: AttentionSpec, inputs: AttentionInputs, kv_lens: torch.Tensor | None = None
) -> Result:
    q, k, v, mask = inputs.q, inputs.k, inputs.v, inputs.mask
    if mask is None and kv_lens is None:
        masked = int(Visibility.of(spec).fully_masked_rows(q.shape[1], k.shape[1]))
        return skip_fully_masked_rows(spec, masked, partial(_unmasked, spec))(inputs)
    is_added = mask is not None and mask.is_floating_point()
    if is_added:  # the operator wants a bias in its inputs' dtype, and it must not be rounded
        inputs = replace(inputs, q=q.float(), k=k.float(), v=v.float())
    out, lse = attend_dense(spec, partial(_masked, spec, is_added), inputs, kv_lens)
    return out.to(spec.dtype), lse


def _unmasked(spec: AttentionSpec, inputs: AttentionInputs) -> Result:
    q, sinks = inputs.q, inputs.sinks
    needs_lse = spec.return_lse or sinks is not None
    out, lse = call_fusion(spec, q, inputs.k, inputs.v, needs_lse, **window_options(spec, q.device))
    if lse is None:
        return out, None
    lse = lse.transpose(1, 2)
    return (out, lse) if sinks is None else add_sinks(out, lse, sinks)


def _masked(
    spec: AttentionSpec,
    is_added: bool,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    bias: torch.Tensor | None,
    is_causal: bool,
    needs_lse: bool,
) -> Result:
    """The kernel for `attend_dense`. The operator's masks have a row for every query, so it is
    given a chunk of queries at a time."""
    assert bias is not None
    batch, heads, queries, _ = q.shape
    planes = (batch, heads) if is_added or bias.shape[1] > 1 else (len(bias), 1)
    q, k, v = q.transpose(1, 2), k.transpose(1, 2).contiguous(), v.transpose(1, 2).contiguous()
    whole, scale = {"atten_mask": bias == -math.inf}, spec.scale
    if is_added:  # the operator would scale the bias too, so the queries are scaled instead
        whole["pse"], q, scale = bias.float().clamp(min=BIAS_FLOOR), q * scale, 1.0
    rows = max(1, MAX_MASK_ELEMENTS // (math.prod(planes) * k.shape[1]))
    parts = []
    for first in range(0, queries, rows):
        chunk = slice(first, first + rows)
        options: dict[str, Any] = {
            name: values.expand(*planes, queries, -1)[:, :, chunk].contiguous()
            for name, values in whole.items()
        }
        parts.append(
            call_fusion(spec, q[:, chunk], k, v, needs_lse, scale=scale, sparse_mode=1, **options)
        )
    out = torch.cat([part for part, _ in parts], 1) if len(parts) > 1 else parts[0][0]
    lse = torch.cat([part for _, part in parts if part is not None], 2) if needs_lse else None
    return out.transpose(1, 2), lse

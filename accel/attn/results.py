"""The last step of every call: results in the form that the spec promises."""

import math

import torch

from accel.attn.merge import add_sinks
from accel.attn.spec import AttentionSpec
from accel.utils.tensors import Result, wants_grad

Output = torch.Tensor | tuple[torch.Tensor, torch.Tensor]


def deliver(spec: AttentionSpec, result: Result, out: torch.Tensor | None) -> Output:
    computed, lse = result
    if out is None:
        out = computed.contiguous()
    elif computed is not out:
        with torch.inference_mode():
            out.copy_(computed)
    if not spec.return_lse:
        return out
    assert lse is not None
    return out, lse.float().contiguous()


def empty_result(
    spec: AttentionSpec, q: torch.Tensor, sinks: torch.Tensor | None, *others: torch.Tensor | None
) -> Result:
    """The result when there is no key to see, or no query, which no kernel is asked for."""
    out = q.new_zeros(*q.shape[:-1], spec.value_head_size)
    lse = torch.full(q.shape[:-1], -math.inf, dtype=torch.float32, device=q.device)
    for tensor in (q, *others):
        if tensor is not None and wants_grad(tensor):  # so that its gradient is zero, not missing
            zero = tensor.flatten()[:0].sum()
            out, lse = out + zero, lse + zero
    return (out, lse) if sinks is None else add_sinks(out, lse, sinks)

"""`torch.ops.hpu.sdpa_recomp_fwd`, the operator under FusedSDPA, with the bridge's schema."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch

from accel_hpu.standin.fused_sdpa import Arguments, attend, rules

SCHEMA = (
    "sdpa_recomp_fwd(Tensor q, Tensor k, Tensor v, Tensor? attention_mask, float p, float scale, "
    "bool is_causal, bool requires_backward, str softmax_mode, Tensor? valid_seq_len, "
    "str seq_padding_type) -> (Tensor, Tensor, Tensor, Tensor)"
)
Tensor = torch.Tensor
listeners: list[Callable[..., None]] = []  # each is given the arguments of every launch


@cache
def define() -> torch.library.Library:
    """Once for the process, as a compiled graph may outlive a stand-in."""
    library = torch.library.Library("hpu", "FRAGMENT")
    library.define(SCHEMA)
    library.impl("sdpa_recomp_fwd", _launch, "CPU")
    library.impl("sdpa_recomp_fwd", _empty_outputs, "Meta")
    return library


def _empty_outputs(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    p: float,
    scale: float,
    is_causal: bool,
    requires_backward: bool,
    mode: str,
    *_: Any,
) -> tuple[Tensor, ...]:
    """The output, the row maximum, the reciprocal of the row sum, and a seed."""
    statistics = (*q.shape[:-1], 1) if requires_backward else (1,)
    return (
        q.new_empty((*q.shape[:-1], v.shape[-1])),
        q.new_empty(statistics, dtype=torch.float32 if mode == "fp32" else q.dtype),
        q.new_empty(statistics, dtype=q.dtype if mode == "fast" else torch.float32),
        q.new_empty((1,), dtype=torch.int32),
    )


def _launch(*args: Any) -> tuple[Tensor, ...]:
    q, k, v, mask, p, scale, is_causal, requires_backward, mode, lengths, padding = args
    with torch._C.DisableTorchFunction():
        outputs = _empty_outputs(*args)
        # Unlike FusedSDPA, it does not group heads. It broadcasts the axes before the last two.
        given = [x for x in (k, v, mask) if x is not None]
        leading = q.shape[:-2]
        if not all(x.ndim == q.ndim and _broadcasts(x.shape[:-2], leading) for x in given):
            raise RuntimeError("sdpa_recomp_fwd needs k, v and the mask to broadcast to q")
        if mode != mode.lower():
            raise RuntimeError("sdpa_recomp_fwd takes its softmax mode in lower case")
        q, k, v = (x.flatten(1, -3) for x in (q, k, v))
        mask = None if mask is None else mask.flatten(1, -3)
        call = Arguments(q, k, v, mask, p, is_causal, scale, mode, True, lengths, padding)
        for is_kept, rule in rules(call):
            if not is_kept:
                raise RuntimeError(f"sdpa_recomp_fwd {rule}")
        for listener in listeners:
            listener(*args)
        found = attend(call)
        wanted = [found.out, found.row_max, 1 / found.row_sum] if requires_backward else [found.out]
        for output, values in zip(outputs, wanted, strict=False):
            output.copy_(values.reshape(output.shape))
    return outputs


def _broadcasts(sizes: torch.Size, wanted: torch.Size) -> bool:
    return all(size in (1, full) for size, full in zip(sizes, wanted, strict=True))

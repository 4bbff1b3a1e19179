"""FusedSDPA as documented. Where the device would be quietly wrong, this refuses or gives NaN."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from accel_hpu.standin.compiler import Compiler

CHUNK_ROWS = 256
MASKED = -1e30  # a bias this low masks its key


class Arguments(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    attn_mask: torch.Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    softmax_mode: str = "None"
    recompute_mode: bool | None = None
    valid_seq_len: torch.Tensor | None = None
    seq_padding_type: str = "left"
    return_dropout_mask: bool = False
    return_attn_probs: bool = False
    window_size: tuple[int, int] = (-1, -1)
    sink: torch.Tensor | None = None


class Softmax(NamedTuple):
    """The result, with each row's largest score and its sum of exponentials, both in float32."""

    out: torch.Tensor
    row_max: torch.Tensor
    row_sum: torch.Tensor


class FusedSDPA:
    def __init__(self, arguments: int, compiler: Compiler, open_card: Callable[[], None]) -> None:
        self._arguments, self._compiler, self._open_card = arguments, compiler, open_card

    def apply(self, *args: Any) -> torch.Tensor:
        if len(args) > self._arguments:
            raise TypeError(f"FusedSDPA takes at most {self._arguments} arguments, not {len(args)}")
        call = Arguments(*args)
        for is_kept, rule in rules(call):
            if not is_kept:
                raise RuntimeError(f"FusedSDPA {rule}")
        self._open_card()
        self._compiler.note("FusedSDPA", args)
        with torch._C.DisableTorchFunction():  # the kernel is one graph, whatever it does inside
            return attend(call).out


def rules(call: Arguments) -> Iterator[tuple[bool, str]]:
    """Pairs of whether a rule is kept and what it says. Each may rely on those before it."""
    q, k, v, mask = call.q, call.k, call.v, call.attn_mask
    mode = call.softmax_mode.lower()
    needs_grad = q.requires_grad or k.requires_grad or v.requires_grad
    recomputes = call.recompute_mode is not False
    yield q.ndim == k.ndim == v.ndim == 4, "is offered here for [batch, heads, tokens, size] only"
    yield q.dtype == k.dtype == v.dtype, "needs q, k and v in one dtype"
    yield q.dtype in (torch.float32, torch.bfloat16), "takes float32 or bfloat16"
    yield len(q) == len(k) and k.shape[:3] == v.shape[:3], "needs matching q, k and v"
    yield q.shape[3] == k.shape[3] <= 576, "needs one head size of up to 576"
    yield q.shape[1] % k.shape[1] == 0, "needs whole groups of heads"
    yield mode in ("none", "fast", "fp32"), f"has no softmax mode {mode!r}"
    yield mode != "fp32" or q.dtype is torch.bfloat16, "has the fp32 mode for bfloat16 only"
    is_fast_training = mode == "fast" and needs_grad and recomputes
    yield call.is_causal or not is_fast_training, "trains in fast mode only if causal"
    yield call.seq_padding_type.lower() in ("left", "right"), "pads left or right"
    wants_more = call.dropout_p or call.return_dropout_mask or call.return_attn_probs
    yield not wants_more, "is offered here without dropout or probabilities"
    if call.valid_seq_len is not None:
        yield call.is_causal and not needs_grad, "takes valid_seq_len in causal inference only"
        is_per_row = call.valid_seq_len.shape == (len(q),)
        yield is_per_row and call.valid_seq_len.dtype is torch.int32, "needs an int32 length a row"
    if tuple(call.window_size) != (-1, -1) or call.sink is not None:
        yield recomputes, "drops a window or a sink without recompute"
    if mask is not None:
        batch, heads, queries, keys = *q.shape[:3], k.shape[2]
        yield not call.is_causal, "cannot take both causality and a mask"
        yield mask.ndim == 4, "needs a mask of rank 4"
        yield mask.dtype in (torch.bool, q.dtype), "needs a float mask in the dtype of q"
        shapes = [(batch, *middle, keys) for middle in ((1, 1), (1, queries), (heads, queries))]
        yield mask.shape in shapes, f"takes a mask shaped as one of {shapes}"
        yield mask.shape[2] * keys * mask.element_size() < 2**31, "overflows at a 2^31-byte plane"


def attend(call: Arguments) -> Softmax:
    q, k, v = call.q, call.k, call.v
    if not (q.numel() and k.numel() and v.numel()):
        junk = q.new_full((*q.shape[:3], v.shape[3]), math.nan)  # uninitialised, on the device
        return Softmax(junk, junk[..., :1], junk[..., :1])
    k, v = (x.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scaled = q.float() * (q.shape[3] ** -0.5 if call.scale is None else call.scale)
    # Skipping masked keys only saves time, so it is done only where it could hide no NaN.
    may_skip = bool(k.abs().max() < 1e30) and bool(v.isfinite().all())
    chunks = []
    for first in range(0, q.shape[2], CHUNK_ROWS):
        rows = slice(first, first + CHUNK_ROWS)
        bias = _bias(call, rows)
        shown = (~(bias.amax((0, 1, 2)) <= MASKED)).nonzero()
        columns = (
            slice(int(shown[0]), int(shown[-1]) + 1) if may_skip and len(shown) else slice(None)
        )
        bias = bias[..., columns].float()
        scores = scaled[:, :, rows] @ k[:, :, columns].mT + bias
        if call.sink is not None:
            sink = call.sink.float().view(-1, 1, 1).expand(*scores.shape[:3], 1)
            scores = torch.cat([scores, sink], -1)
        weights = scores.softmax(-1)
        out = weights[..., : bias.shape[-1]] @ v[:, :, columns]
        # The largest weight is `exp(0)` over the sum.
        row_max, row_sum = scores.detach().amax(-1, True), 1 / weights.detach().amax(-1, True)
        is_masked = bias.amax(-1, keepdim=True) <= MASKED
        chunks.append([x.masked_fill(is_masked, math.nan) for x in (out, row_max, row_sum)])
    out, row_max, row_sum = (torch.cat(field, 2) for field in zip(*chunks, strict=True))
    return Softmax(out.to(q.dtype), row_max, row_sum)


def _bias(call: Arguments, rows: slice) -> torch.Tensor:
    """The bias for these query rows. Causality starts at the top left."""
    queries, keys, mask = call.q.shape[2], call.k.shape[2], call.attn_mask
    i, j = torch.arange(queries)[rows].view(1, 1, -1, 1), torch.arange(keys).view(1, 1, 1, -1)
    bias = torch.zeros(1, 1, 1, keys)
    if mask is not None:
        bias = (mask if mask.shape[2] == 1 else mask[:, :, rows]).detach()
        bias = torch.where(bias, 0.0, -math.inf) if bias.dtype is torch.bool else bias
    left, right = call.window_size
    if call.is_causal:
        bias = torch.where(j <= i, bias, -math.inf)
    if left >= 0:  # whether the device counts the query itself is not known
        bias = torch.where(j > i - left, bias, -math.inf)
    if right >= 0:
        bias = torch.where(j <= i + right, bias, -math.inf)
    if call.valid_seq_len is not None:
        lengths = call.valid_seq_len.view(-1, 1, 1, 1)
        is_left = call.seq_padding_type.lower() == "left"
        is_real = (j >= keys - lengths) if is_left else (i < lengths)
        bias = torch.where(is_real, bias, -math.inf)
    return bias

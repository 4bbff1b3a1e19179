"""Which keys a query sees, and masks in a form that any fused kernel can take."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from accel.attn.batch import MAX_TOKENS, Span
from accel.attn.spec import AttentionSpec
from accel.utils.index import Ints
from accel.utils.tensors import to_device

UNBOUNDED = 2 * MAX_TOKENS - 1  # past any distance, and still safe to add to a position in int32
SEQUENCE_STRIDE = 4 * MAX_TOKENS  # keeps the positions of two sequences apart, negative ones too
FAR_FROM_ZERO = 128  # a bias past this would round away part of the scores that it is added to
SWAMPING_BIAS = -1e18  # added to a score, it leaves nothing of it, even in float64


@dataclass(frozen=True, slots=True)
class Visibility:
    """The query at position `p` sees keys `p - window_left` to `p + window_right`, both included.

    A chunk narrows that range, and the query's span widens it. Neither end falls as `p` rises.
    Query `i` of `n`, over `m` keys, stands at `i + m - n`. Methods take arrays or tensors alike.
    """

    window_left: int
    window_right: int
    chunk: int = 0  # 0 for none
    window_in_spans: bool = False

    @classmethod
    def of(cls, spec: AttentionSpec) -> "Visibility":
        left = UNBOUNDED if spec.window is None else min(spec.window - 1, UNBOUNDED)
        chunk = min(spec.chunk or 0, UNBOUNDED)
        return cls(left, 0 if spec.is_causal else left, chunk, spec.window_in_spans)

    def window_size(self, unbounded: int = -1) -> tuple[int, int]:
        """Both bounds for a vendor's kernel, with its own number for "no bound"."""
        left, right = self.window_left, self.window_right
        return (
            unbounded if left >= MAX_TOKENS else left,
            unbounded if right >= MAX_TOKENS else right,
        )

    def hides_earlier(self, keys: int) -> bool:
        """Whether some query of a sequence with this many keys misses a key before it."""
        return self.window_left < keys - 1 or 0 < self.chunk < keys

    def hides_later(self, queries: int) -> bool:
        """Whether some query of a sequence with this many queries misses a key after it."""
        return self.window_right < queries - 1

    def first_key(self, positions: Any, span_starts: Any = None) -> Any:
        first = in_window = positions - self.window_left
        if self.chunk:
            first = _at_least(first, positions // self.chunk * self.chunk)
        if span_starts is not None:
            first = _at_most(first, span_starts)
            if self.window_in_spans:
                first = _at_least(first, in_window)
        return _at_least(first, 0)

    def key_end(self, positions: Any, kv_lens: Any, span_ends: Any = None) -> Any:
        end = positions + (self.window_right + 1)
        if span_ends is not None:
            end = _at_least(end, span_ends)
        return _at_least(_at_most(end, kv_lens), 0)

    def key_range(
        self, positions: Any, kv_lens: Any, span_starts: Any = None, span_ends: Any = None
    ) -> tuple[Any, Any]:
        """The first key that each position sees, and the end. They are equal if it sees none.

        The last two arguments are what `Spans.around` gives.
        """
        end = self.key_end(positions, kv_lens, span_ends)
        return _at_most(self.first_key(positions, span_starts), end), end

    def mask(self, positions: torch.Tensor, keys: torch.Tensor, kv_lens: Any) -> torch.Tensor:
        """True where a position sees a key. The three broadcast."""
        first, end = self.key_range(positions, kv_lens)
        return (keys >= first) & (keys < end) if self.hides_earlier(UNBOUNDED) else keys < end

    def fully_masked_rows(self, query_lens: Any, kv_lens: Any) -> Ints:
        """How many of each sequence's first queries see no key."""
        before_any = np.maximum(query_lens - kv_lens - self.window_right, 0)
        return np.where(kv_lens > 0, before_any, query_lens)


class Spans:
    """A batch's spans along one line, so that one search finds the span of every query."""

    def __init__(self, spans: Sequence[Sequence[Span]]) -> None:
        self.by_sequence = spans
        placed = [(i, start, end) for i, own in enumerate(spans) for start, end in own]
        sequences, starts, ends = np.array([*placed, (len(spans), 0, 0)], np.int64).T
        self._bounds = np.stack([starts, ends]) + sequences * SEQUENCE_STRIDE

    def around(self, sequences: Any, positions: Any) -> tuple[Any, Any]:
        """The start and end of each position's span; the position itself if it is in none."""
        at = sequences * SEQUENCE_STRIDE + positions
        if isinstance(at, torch.Tensor):
            starts, ends = to_device(self._bounds, at.device)
            found = torch.searchsorted(ends, at, side="right")
        else:
            starts, ends = self._bounds
            found = ends.searchsorted(at, side="right")
        before, after = starts[found] - at, ends[found] - at
        is_inside = before <= 0
        return positions + is_inside * before, positions + is_inside * after


class Bias(NamedTuple):
    """A mask to add to the scores, with a finite entry near zero in every row.

    Kernels disagree on fully masked rows, and their backward passes lose a row whose entries are
    all far from zero. The last three fields hold one value for each row.
    """

    values: torch.Tensor
    is_fully_masked: torch.Tensor  # such a row is shown every key, so clear its output
    shift: torch.Tensor | None  # what was taken from a float mask's row; add it to the lse
    is_swamped: torch.Tensor | None  # exact arithmetic too would lose its scores, so zero its query

    def prepare_queries(self, q: torch.Tensor) -> torch.Tensor:
        """`q` is `[batch, queries, heads, size]`."""
        if self.is_swamped is None or not _may_hold_any(self.is_swamped):
            return q
        return q.masked_fill(self.is_swamped.transpose(1, 2), 0)

    def correct_output(self, out: torch.Tensor) -> torch.Tensor:
        """`out` is `[batch, queries, heads, size]`."""
        if not _may_hold_any(self.is_fully_masked):
            return out
        return out.masked_fill(self.is_fully_masked.transpose(1, 2), 0)

    def correct_lse(self, lse: torch.Tensor) -> torch.Tensor:
        """`lse` is `[batch, queries, heads]`."""
        if self.shift is not None:
            lse = lse + self.shift[..., 0].transpose(1, 2)
        return lse.masked_fill(self.is_fully_masked[..., 0].transpose(1, 2), -math.inf)


def to_bias(mask: torch.Tensor, dtype: torch.dtype, floor: float = -math.inf) -> Bias:
    """Of a mask with four axes. A boolean one becomes `dtype`, and no entry lies below `floor`."""
    if mask.dtype is torch.bool:
        is_masked = mask.view(torch.uint8).amax(-1, keepdim=True) == 0
        hidden = torch.where(is_masked, 0, floor).to(dtype)
        return Bias(torch.where(mask, 0, hidden), is_masked, None, None)
    top = mask.detach().amax(-1, keepdim=True)
    is_masked, is_far = top == -math.inf, top.abs() > FAR_FROM_ZERO
    values, shift, is_swamped = mask, None, None
    if _may_hold_any(is_far):
        shift = torch.where(is_far & ~is_masked, top, 0)
        values, is_swamped = (mask - shift).masked_fill(is_masked, 0), top.float() < SWAMPING_BIAS
    if floor > torch.finfo(values.dtype).min:
        values = values.clamp(min=floor)
    return Bias(values, is_masked, shift, is_swamped)


def restrict(mask: torch.Tensor | None, visible: torch.Tensor) -> torch.Tensor:
    """A boolean or float mask that also hides what `visible` does not show."""
    if mask is None:
        return visible
    return mask & visible if mask.dtype is torch.bool else torch.where(visible, mask, -math.inf)


def _may_hold_any(flags: torch.Tensor) -> bool:
    """Only on the host can this be known without waiting."""
    return not flags.is_cpu or bool(flags.any())


def _at_least(values: Any, least: Any) -> Any:
    if isinstance(values, np.ndarray):  # its `clip` is slow to start
        return np.maximum(values, least)
    return max(values, least) if isinstance(values, int) else values.clip(min=least)


def _at_most(values: Any, most: Any) -> Any:
    if isinstance(values, np.ndarray):
        return np.minimum(values, most)
    return min(values, most) if isinstance(values, int) else values.clip(max=most)

"""Device code: which keys a query sees, as `attn/mask.py` says. The scheduler uses it too."""

from typing import NamedTuple

import triton
import triton.language as tl

from accel.attn.mask import UNBOUNDED, Visibility
from accel.kernels.schedule import query_rows

QUERY_INTS = tl.constexpr(query_rows.QUERY_INTS)
SPAN_START = tl.constexpr(query_rows.SPAN_START)
SPAN_END = tl.constexpr(query_rows.SPAN_END)
QUERY_INDEX = tl.constexpr(query_rows.QUERY_INDEX)
NO_SPAN_START = tl.constexpr(query_rows.NO_SPAN_START)
NO_SPAN_END = tl.constexpr(query_rows.NO_SPAN_END)


class Rule(NamedTuple):
    window_left: tl.tensor
    window_right: tl.tensor
    chunk: tl.tensor  # 0 for none
    span_left: tl.tensor  # the window's left edge inside a span
    query_rows_at: tl.tensor  # in the work list; 0 without spans or a tree


def rule_of(visibility: Visibility, query_rows_at: int = 0) -> Rule:
    left, right = visibility.window_left, visibility.window_right
    span_left = left if visibility.window_in_spans else UNBOUNDED
    return Rule(left, right, visibility.chunk, span_left, query_rows_at)


@triton.jit
def first_key(rule: Rule, work: tl.tensor, row: tl.tensor, position: tl.tensor) -> tl.tensor:
    """Of the query in this row of q. A negative row is in no span."""
    first = position - rule.window_left
    if rule.chunk > 0:
        first = tl.maximum(first, position // rule.chunk * rule.chunk)
    if rule.query_rows_at > 0:
        start = tl.load(query_row(rule, work, row) + SPAN_START, row >= 0, NO_SPAN_START)
        first = tl.maximum(tl.minimum(first, start), position - rule.span_left)
    return tl.maximum(first, 0)


@triton.jit
def key_end(rule: Rule, work: tl.tensor, row: tl.tensor, position: tl.tensor) -> tl.tensor:
    """It may lie past the sequence's last key."""
    end = position + rule.window_right + 1
    if rule.query_rows_at > 0:
        end = tl.maximum(end, tl.load(query_row(rule, work, row) + SPAN_END, row >= 0, NO_SPAN_END))
    return end


@triton.jit
def query_row(rule: Rule, work: tl.tensor, row: tl.tensor) -> tl.tensor:
    return work + rule.query_rows_at + row * QUERY_INTS

"""Device code: the scheduler's kernel for spans and trees. See `schedule/query_rows.py`."""

import triton
import triton.language as tl

from accel.kernels.triton import visibility
from accel.kernels.triton.prefixes import Step, load_lengths
from accel.kernels.triton.visibility import Rule

AT_ONCE = tl.constexpr(512)  # queries


@triton.jit
def describe_queries(
    starts: tl.tensor,
    kv_lens: tl.tensor,
    work: tl.tensor,
    spans: tl.tensor,
    listed: tl.tensor,
    step: Step,
    rule: Rule,
    T: tl.constexpr,
) -> None:
    """One program per sequence. `spans` is the `span_table` of the first `listed` of them."""
    own = tl.program_id(0)
    first, queries, keys = load_lengths(starts, kv_lens, own, step)
    table = tl.load(spans + own, own < listed, 0)
    count = (tl.load(spans + own + 1, own < listed, 0) - table) // 2
    for skipped in range(0, queries, AT_ONCE):
        index = skipped + tl.arange(0, AT_ONCE)
        start, end = _span_around(spans + table, count, keys - queries + index)
        rows, exists = visibility.query_row(rule, work, first + index), index < queries
        tl.store(rows + visibility.SPAN_START, start, exists)
        tl.store(rows + visibility.SPAN_END, end, exists)
        tl.store(rows + visibility.QUERY_INDEX, index, exists)


@triton.jit
def _span_around(
    spans: tl.tensor, count: tl.tensor, positions: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    found, left = positions * 0, count  # by halves, the last span that starts early enough
    while left > 1:
        half = left // 2
        found += tl.where(tl.load(spans + 2 * (found + half)) <= positions, half, 0)
        left -= half
    start = tl.load(spans + 2 * found, found < count, 0)
    end = tl.load(spans + 2 * found + 1, found < count, 0)
    is_inside = (start <= positions) & (positions < end)
    return (
        tl.where(is_inside, start, visibility.NO_SPAN_START),
        tl.where(is_inside, end, visibility.NO_SPAN_END),
    )

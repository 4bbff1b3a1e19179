"""Row lengths fitted to a workload."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, islice

from accel_hpu.bucketing.packing import PASS_COST
from accel_hpu.bucketing.ranges import cdiv, doubling
from accel_hpu.bucketing.score import Steps, arrivals, packed_totals, row_cost
from accel_hpu.bucketing.settings import Settings
from accel_hpu.bucketing.strategies import row_lengths
from accel_hpu.bucketing.table import Buckets

UNIT = 128  # rows are multiples of it, as the vendor's are
MAX_UNITS = 256  # under a large token budget the unit grows, to bound the search
ROUNDS = 3
MAX_STEPS = 2500  # more change the result little, and every try packs them all
SAMPLE = 20_000  # prompts
LEAST_TO_HOLD_OUT = 1000


def fit_lengths(steps: Steps, count: int, settings: Settings) -> list[int]:
    """At most `count` row lengths, the last being `max_tokens`.

    Packs depend on the lengths and the best lengths on the packs, so the two are improved in
    turn, from several starts.
    """
    steps = steps[:MAX_STEPS]
    singles = [length for step in steps for length in step]
    ratio = (settings.max_tokens / UNIT) ** (1 / max(1, min(count, MAX_UNITS) - 1))
    geometric = (UNIT * round(ratio**i) for i in range(min(count, MAX_UNITS)))
    starts = [
        row_lengths(settings),
        _best_lengths(geometric, count, settings),
        _best_lengths(singles, count, settings),
        _best_lengths(map(sum, steps), count, settings),
    ]
    costs: dict[tuple[int, ...], int] = {}
    for lengths in starts:
        for _ in range(ROUNDS):
            if tuple(lengths) in costs:
                break
            buckets = Buckets((1, length, 0) for length in lengths)
            totals = list(packed_totals(steps, buckets, settings))
            rows = (buckets.round_up(1, total).query for total in totals)
            costs[tuple(lengths)] = sum(row_cost(row) + PASS_COST for row in rows)
            lengths = _best_lengths(totals, count, settings)
    best = min((key for key in costs if len(key) <= count), key=costs.__getitem__)
    # Shapes to spare go to prompts longer than any in the log, which would else fill a whole row.
    spare = list(doubling(2 * max(best[:-1], default=UNIT), best[-1]))
    return sorted({*best, *spare[: count - len(best)]})


def _best_lengths(totals: Iterable[int], count: int, settings: Settings) -> list[int]:
    """The lengths that pad these passes most cheaply, by dynamic programming."""
    budget = settings.max_tokens
    unit = UNIT * cdiv(budget, UNIT * MAX_UNITS)
    passes = Counter(min(cdiv(total, unit) * unit, budget) for total in totals)
    sizes = sorted({*passes, budget})
    below = list(accumulate((passes[size] for size in sizes), initial=0))
    # best[i] serves the passes up to sizes[i], which is its last length.
    best = [(below[i + 1] * row_cost(size), [size]) for i, size in enumerate(sizes)]
    for _ in range(min(count, len(sizes)) - 1):
        for i in reversed(range(len(sizes))):
            for j, (cost, lengths) in enumerate(best[:i]):
                cost += (below[i + 1] - below[j + 1]) * row_cost(sizes[i])
                if cost < best[i][0]:
                    best[i] = cost, [*lengths, sizes[i]]
    return best[-1][1]


def sample_steps(lengths: Sequence[int], settings: Settings) -> tuple[Steps, Steps]:
    """Steps to fit on, and steps of other prompts to score on. A short log serves as both.

    A prompt over the token budget counts as the chunks that it would be served in.
    """
    draws, budget = random.Random(0), settings.max_tokens
    drawn = draws.sample(lengths, min(len(lengths), SAMPLE))
    chunks = (min(budget, length - done) for length in drawn for done in range(0, length, budget))
    sample = list(islice(chunks, SAMPLE))
    halves = (sample, sample) if len(lengths) < LEAST_TO_HOLD_OUT else (sample[::2], sample[1::2])
    return arrivals(halves[0], settings, seed=0), arrivals(halves[1], settings, seed=1)

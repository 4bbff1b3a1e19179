"""The modelled cost of serving prompts, under accel's packing and under the vendor's."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from accel_hpu.bucketing.packing import Prompt, pack_prompts
from accel_hpu.bucketing.settings import Settings
from accel_hpu.bucketing.strategies import make_buckets, row_lengths
from accel_hpu.bucketing.table import TOKEN_COST, Buckets

Steps = Sequence[Sequence[int]]  # the lengths of the prompts that arrive together
VENDOR_SCHEMES = {
    "vendor's default": ("exp", False),
    "vendor's lin": ("lin", False),
    "vendor's pad": ("pad", False),
    "vendor's merged exp": ("exp", True),
    "vendor's merged lin": ("lin", True),
    "vendor's merged pad": ("pad", True),
}


@dataclass(frozen=True)
class Score:
    """`flops` and `tokens` are over the unpadded ideal. `shapes` counts those without context."""

    shapes: int
    flops: float
    tokens: float
    passes_per_prompt: float


def arrivals(lengths: Sequence[int], settings: Settings, seed: int) -> Steps:
    """Each step takes from 1 to `max_prompts` of the next prompts, as far as the tokens allow."""
    draws, steps, at = random.Random(seed), [], 0
    while at < len(lengths):
        step = list(lengths[at : at + draws.randint(1, settings.max_prompts)])
        while len(step) > 1 and sum(step) > settings.max_tokens:
            step.pop()
        steps.append(step)
        at += len(step)
    return steps


def packed_totals(steps: Steps, buckets: Buckets, settings: Settings) -> Iterator[int]:
    """The real tokens of each pass that accel would run."""
    for step in steps:
        prompts = [Prompt(length, 0, i) for i, length in enumerate(step)]
        for pack in pack_prompts(prompts, buckets, settings):
            yield sum(prompt.tokens for prompt in pack)


def score_passes(steps: Steps, totals: Iterable[int], buckets: Buckets) -> Score:
    lengths = [length for step in steps for length in step]
    rows = [buckets.round_up(1, total).query for total in totals]
    return Score(
        shapes=sum(not bucket.context for bucket in buckets),
        flops=sum(map(row_cost, rows)) / sum(map(row_cost, lengths)),
        tokens=sum(rows) / sum(lengths),
        passes_per_prompt=len(rows) / len(lengths),
    )


def score_packing(steps: Steps, buckets: Buckets, settings: Settings) -> Score:
    return score_passes(steps, packed_totals(steps, buckets, settings), buckets)


def score_vendor(steps: Steps, scheme: str, settings: Settings) -> Score:
    """The vendor runs each prompt alone, or merges all that the token budget holds."""
    strategy, is_merged = VENDOR_SCHEMES[scheme]
    variables = (("VLLM_BUCKETING_STRATEGY", strategy),)
    buckets, _ = make_buckets(
        replace(settings, merged_prefill=is_merged, vendor_variables=variables)
    )
    totals = map(sum, steps) if is_merged else (length for step in steps for length in step)
    return score_passes(steps, totals, buckets)


def row_cost(tokens: int) -> int:
    return tokens * (TOKEN_COST + tokens)


def compare(steps: Steps, fitted: Iterable[int], settings: Settings) -> dict[str, Score]:
    """The vendor's schemes, then accel's own row lengths and the `fitted` ones."""
    scores = {scheme: score_vendor(steps, scheme, settings) for scheme in VENDOR_SCHEMES}
    for scheme, lengths in (("accel's own", row_lengths(settings)), ("fitted", fitted)):
        scores[scheme] = score_packing(steps, Buckets((1, n, 0) for n in lengths), settings)
    return scores

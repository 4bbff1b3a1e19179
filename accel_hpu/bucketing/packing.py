"""Which sequences share a pass, chosen by modelled cost."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from accel_hpu.bucketing.settings import Settings
from accel_hpu.bucketing.table import TOKEN_COST, Bucket, Buckets

PASS_COST = 32 * TOKEN_COST  # of launching a pass; without it each prompt might run alone
WINDOW_PACKS = 4  # prompts are packed this many full packs at a time, so that time stays linear


class Prompt(NamedTuple):
    """`context` counts the keys that it reads beyond its own `tokens`. `id` is the caller's."""

    tokens: int
    context: int
    id: int


Pack = list[Prompt]
Priced = tuple[int, list[Pack]]


def needed_shape(pack: Pack, buckets: Buckets, is_merged: bool) -> tuple[int, int, int]:
    """One row for all the prompts, or a row for each."""
    tokens, contexts = [p.tokens for p in pack], [p.context for p in pack]
    if is_merged:
        return 1, sum(tokens), buckets.blocks(sum(contexts))
    return len(pack), max(tokens), buckets.blocks(max(contexts))


def pack_prompts(prompts: Sequence[Prompt], buckets: Buckets, settings: Settings) -> list[Pack]:
    """Every pack fits a bucket, unless it is one prompt that no bucket holds."""
    choose = _merged if settings.merged_prefill else _batched
    window = WINDOW_PACKS * settings.max_prompts
    packs = []
    for first in range(0, len(prompts), window):
        longest_first = sorted(prompts[first : first + window], reverse=True)
        packs += choose(longest_first, buckets, settings.max_prompts)[1]
    return packs


def group_decodes(blocks: Sequence[int], buckets: Buckets) -> Iterator[range]:
    """The fewest runs of sequences that each fit a bucket, given each sequence's blocks."""
    first = total = 0
    for i, count in enumerate(blocks):
        total += count
        if i > first and not buckets.find(i + 1 - first, 1, total):
            yield range(first, i)
            first, total = i, count
    if blocks:
        yield range(first, len(blocks))


def _price(bucket: Bucket, buckets: Buckets) -> int:
    return bucket.cost(buckets.block_size) + PASS_COST


def _merged(prompts: Pack, buckets: Buckets, most: int) -> Priced:
    """A long context is paid for by its whole row, so like contexts are also tried apart."""
    together = _best_fit(prompts, buckets, most)
    if not any(prompt.context for prompt in prompts):
        return together
    kinds = defaultdict(list)
    for prompt in prompts:
        kinds[buckets.round_up(1, 2, buckets.blocks(prompt.context)).context].append(prompt)
    apart = [_best_fit(kind, buckets, most) for kind in kinds.values()]
    return min(together, (sum(cost for cost, _ in apart), [p for _, ps in apart for p in ps]))


def _best_fit(prompts: Pack, buckets: Buckets, most: int) -> Priced:
    """Tries each bucket as the length of a row."""
    total = sum(prompt.tokens for prompt in prompts)
    tried = []
    for length in buckets.queries:
        tried.append(_first_fit(prompts, buckets, most, length))
        if length >= total:
            break
    return min(tried)


def _first_fit(prompts: Pack, buckets: Buckets, most: int, length: int) -> Priced:
    """A prompt longer than `length` opens a longer row, whose padding later prompts may fill."""
    cost, packs, waiting = 0, [], prompts
    while waiting:
        pack, others, waiting = waiting[:1], waiting[1:], []
        tokens, context = pack[0].tokens, pack[0].context
        own = buckets.find(1, tokens, buckets.blocks(context))
        room = max(length, own.query) if own else -1
        for prompt in others:
            if (
                tokens + prompt.tokens <= room
                and len(pack) < most
                and (
                    not context + prompt.context
                    or buckets.find(
                        1, tokens + prompt.tokens, buckets.blocks(context + prompt.context)
                    )
                )
            ):
                pack.append(prompt)
                tokens, context = tokens + prompt.tokens, context + prompt.context
            else:
                waiting.append(prompt)
        cost += _price(buckets.round_up(1, tokens, buckets.blocks(context)), buckets)
        packs.append(pack)
    return cost, packs


def _batched(prompts: Pack, buckets: Buckets, most: int) -> Priced:
    """A row for each prompt: the cheapest way to cut the sorted prompts into batches."""
    best: list[Priced] = [(0, [])]
    for end in range(1, len(prompts) + 1):
        options = []
        for first in range(max(0, end - min(most, buckets.batches[-1])), end):
            pack, (cost, packs) = prompts[first:end], best[first]
            shape = needed_shape(pack, buckets, is_merged=False)
            if len(pack) == 1 or buckets.find(*shape):
                options.append((cost + _price(buckets.round_up(*shape), buckets), [*packs, pack]))
        best.append(min(options))
    return best[-1]

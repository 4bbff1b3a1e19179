"""Buckets, their modelled cost, and finding the cheapest that fits."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from accel_hpu.bucketing.ranges import cdiv, fallback_size

TOKEN_COST = 26624  # one token through the linear layers of an 8B Llama, in query-key pairs
FALLBACK_BASES = (2, 32, 32)


class Bucket(NamedTuple):
    """A compiled shape, in vllm-gaudi's notation.

    Prefill: `batch` rows of `query` tokens, each row with `context` blocks of earlier keys.
    Decode has `query` 1: `batch` sequences over `context` blocks in all.
    """

    batch: int
    query: int
    context: int

    @property
    def is_decode(self) -> bool:
        return self.query == 1

    @property
    def tokens(self) -> int:
        return self.batch * self.query

    def keys(self, block_size: int) -> int:
        """The keys that the whole pass reads."""
        cached = self.context * block_size
        return cached if self.is_decode else self.batch * (cached + self.query)

    def cost(self, block_size: int) -> int:
        """Modelled FLOPs, in query-key pairs."""
        return self.tokens * TOKEN_COST + self.query * self.keys(block_size)


class Buckets:
    """An unchanging set of buckets, all for prefill or all for decode.

    Attributes:
        batches, queries, contexts: the values that each field takes, in order.
    """

    def __init__(self, buckets: Iterable[tuple[int, int, int]], block_size: int = 128) -> None:
        self.block_size = block_size
        self._buckets = sorted({Bucket(*bucket) for bucket in buckets})
        self._by_cost = sorted(self._buckets, key=lambda bucket: bucket.cost(block_size))
        self.batches, self.queries, self.contexts = (
            sorted({getattr(b, field) for b in self._buckets}) for field in Bucket._fields
        )
        self._found: dict[tuple[int, int, int], Bucket | None] = {}

    def __iter__(self) -> Iterator[Bucket]:
        return iter(self._buckets)

    def __len__(self) -> int:
        return len(self._buckets)

    def find(self, batch: int, query: int, context: int = 0) -> Bucket | None:
        """The cheapest bucket that is large enough in every field, if there is one."""
        cell = (
            bisect_left(self.batches, batch),
            bisect_left(self.queries, query),
            bisect_left(self.contexts, context),
        )
        if cell not in self._found:
            fitting = (
                bucket
                for bucket in self._by_cost
                if bucket.batch >= batch and bucket.query >= query and bucket.context >= context
            )
            self._found[cell] = next(fitting, None)
        return self._found[cell]

    def round_up(self, batch: int, query: int, context: int = 0) -> Bucket:
        """What `find` gives, or else a shape outside the set. It is never too small."""
        if bucket := self.find(batch, query, context):
            return bucket
        axes = (self.batches, self.queries, self.contexts)
        return Bucket(*map(_round_up, (batch, query, context), axes, FALLBACK_BASES))

    def blocks(self, keys: int) -> int:
        return cdiv(keys, self.block_size)


def _round_up(size: int, sizes: list[int], base: int) -> int:
    at = bisect_left(sizes, size)
    return sizes[at] if at < len(sizes) else fallback_size(size, base)

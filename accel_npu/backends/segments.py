"""A step's queries as the operators can take them: in runs where every row sees a key."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np

from accel.attn.step import Step, blind_rows
from accel.attn.tables import Ints, offsets, ranges


@dataclass(frozen=True)
class Segments:
    """One entry per run of query rows. The vendor leaves rows without keys undefined."""

    sequences: Ints
    first_rows: Ints
    query_lens: Ints
    first_keys: Ints  # counted within the sequence
    kv_lens: Ints

    @classmethod
    def of(cls, step: Step) -> Self:
        keys = step.kv_lens
        queries = step.query_lens - blind_rows(step.spec, step.query_lens, keys)
        kept = np.flatnonzero(queries)
        first_rows = step.query_starts[1:] - queries
        return cls(kept, first_rows[kept], queries[kept], np.zeros_like(kept), keys[kept])

    def __len__(self) -> int:
        return len(self.sequences)

    def __getitem__(self, which: slice | Ints) -> Self:
        return type(self)(*(getattr(self, field.name)[which] for field in fields(self)))

    @property
    def positions(self) -> Ints:
        """Of every query row, among its segment's keys."""
        return ranges(self.kv_lens - self.query_lens, self.query_lens)

    def without_keys_before(self, first_keys: Ints) -> Self:
        """Masks are aligned at the end, so dropping a sequence's oldest keys moves nothing."""
        dropped = first_keys[self.sequences]
        return replace(self, first_keys=dropped, kv_lens=self.kv_lens - dropped)

    def cut(self, most_queries: int, is_causal: bool) -> Self:
        """Long segments as several short ones. Not for windows."""
        counts = -(-self.query_lens // most_queries)
        pieces = self[np.arange(len(self)).repeat(counts)]
        before = ranges(0, counts) * most_queries
        query_lens = np.minimum(pieces.query_lens - before, most_queries)
        after = pieces.query_lens - before - query_lens
        return replace(
            pieces,
            first_rows=pieces.first_rows + before,
            query_lens=query_lens,
            kv_lens=pieces.kv_lens - after * is_causal,
        )

    def groups(self, most_segments: int, most_tokens: int, counts_keys: bool) -> Iterator[Self]:
        """Neighbours that fit one call. Each must fit alone."""
        lens = np.maximum(self.query_lens, self.kv_lens) if counts_keys else self.query_lens
        starts, first = offsets(lens), 0
        while first < len(self):
            fitting = int(np.searchsorted(starts, starts[first] + most_tokens, side="right")) - 1
            end = min(max(fitting, first + 1), first + most_segments)
            yield self[first:end]
            first = end

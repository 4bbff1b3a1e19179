"""A step's queries as vendors' kernels can take them: in runs where every row sees a key."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np
import torch

from accel.attn.metadata import AttentionMetadata
from accel.utils.index import Ints, cdiv, indptr, ragged_arange
from accel.utils.tensors import Rows, row_index


@dataclass(frozen=True)
class Segments:
    """One entry per run of query rows. Kernels disagree on fully masked rows, so it has none."""

    sequences: Ints
    first_rows: Ints
    query_lens: Ints
    first_keys: Ints  # counted within the sequence
    kv_lens: Ints

    @classmethod
    def of(cls, metadata: AttentionMetadata) -> Self:
        keys, queries = metadata.kv_lens, metadata.query_lens
        queries = queries - metadata.visibility.fully_masked_rows(queries, keys)
        kept = np.flatnonzero(queries)
        first_rows = metadata.cu_seqlens_q[1:] - queries
        return cls(kept, first_rows[kept], queries[kept], np.zeros_like(kept), keys[kept])

    def __len__(self) -> int:
        return len(self.sequences)

    def __getitem__(self, which: slice | Ints) -> Self:
        return type(self)(*(getattr(self, field.name)[which] for field in fields(self)))

    @property
    def positions(self) -> Ints:
        """Each query row's position among its segment's keys."""
        return ragged_arange(self.kv_lens - self.query_lens, self.query_lens)

    def query_rows(self, device: torch.device) -> Rows:
        return row_index(self.first_rows, self.query_lens, device)

    def key_rows(self, metadata: AttentionMetadata) -> Rows:
        """The segments' rows of a packed `k` and `v`."""
        firsts = indptr(metadata.kv_lens)[self.sequences] + self.first_keys
        return row_index(firsts, self.kv_lens, metadata.device)

    def in_window(self, metadata: AttentionMetadata, page_size: int) -> Self:
        """Without the pages behind the window, which the runtime may have freed.

        Queries are aligned at the end, so dropping a sequence's oldest keys moves no mask.
        """
        firsts = metadata.first_keys[self.sequences] // page_size * page_size
        dropped = np.maximum(firsts - self.first_keys, 0)
        return replace(self, first_keys=self.first_keys + dropped, kv_lens=self.kv_lens - dropped)

    def by_chunk(self, metadata: AttentionMetadata) -> Self:
        """Whole sequences as one causal segment for each of the spec's chunks that has a query."""
        if not (chunk := metadata.visibility.chunk):
            return self
        first_chunks = (self.kv_lens - self.query_lens) // chunk
        counts = cdiv(self.kv_lens, chunk) - first_chunks
        whole = self[np.arange(len(self)).repeat(counts)]
        starts = ragged_arange(first_chunks, counts) * chunk
        ends, first_query = (
            np.minimum(starts + chunk, whole.kv_lens),
            whole.kv_lens - whole.query_lens,
        )
        skipped = np.maximum(starts - first_query, 0)
        return replace(
            whole,
            first_rows=whole.first_rows + skipped,
            query_lens=ends - first_query - skipped,
            first_keys=starts,
            kv_lens=ends - starts,
        )

    def page_ids(self, metadata: AttentionMetadata, page_size: int) -> Ints:
        """Each segment's pages, end to end. A cache block is a whole number of pages."""
        counts, parts = cdiv(self.kv_lens, page_size), metadata.block_size // page_size
        columns = ragged_arange(self.first_keys // page_size, counts)
        blocks = metadata.block_ids_cpu(self.sequences.repeat(counts), columns // parts)
        return blocks * parts + columns % parts

    def chunked(self, most_queries: int, is_causal: bool) -> Self:
        """Long segments as several short ones. Not for windows."""
        counts = cdiv(self.query_lens, most_queries)
        chunks = self[np.arange(len(self)).repeat(counts)]
        before = ragged_arange(0, counts) * most_queries
        query_lens = np.minimum(chunks.query_lens - before, most_queries)
        after = chunks.query_lens - before - query_lens
        return replace(
            chunks,
            first_rows=chunks.first_rows + before,
            query_lens=query_lens,
            kv_lens=chunks.kv_lens - after * is_causal,
        )

    def groups(self, most_segments: int, most_tokens: int, counts_keys: bool) -> Iterator[Self]:
        """Neighbours that fit one call. Each must fit alone."""
        lens = np.maximum(self.query_lens, self.kv_lens) if counts_keys else self.query_lens
        starts, first = indptr(lens), 0
        while first < len(self):
            fitting = int(np.searchsorted(starts, starts[first] + most_tokens, side="right")) - 1
            end = min(max(fitting, first + 1), first + most_segments)
            yield self[first:end]
            first = end


def padded_table(ids: Ints, counts: Ints, width: int | None = None) -> Ints:
    """`[len(counts), width]`, int32. Padding repeats a row's last id, as kernels read ahead."""
    columns = np.minimum(np.arange(width or counts.max()), counts[:, None] - 1)
    return ids[indptr(counts)[:-1, None] + columns].astype(np.int32)

"""Any step's keys as pages of the one size that all of the vendor's documents allow."""

import numpy as np
import torch

from accel.plugin import (
    AttentionMetadata,
    Ints,
    Layout,
    Segments,
    cdiv,
    indptr,
    padded_table,
    ragged_arange,
)

PAGE_SIZE = 128


def as_pages(store: torch.Tensor) -> torch.Tensor:
    """A view, `[pages, PAGE_SIZE, kv_heads, size]`. A larger cache block is several pages."""
    return store.view(-1, PAGE_SIZE, *store.shape[-2:])


def paged_segments(metadata: AttentionMetadata) -> Segments:
    return Segments.of(metadata).in_window(metadata, PAGE_SIZE)


def page_table(metadata: AttentionMetadata, segments: Segments, width: int | None = None) -> Ints:
    """Each segment's pages in the cache or, if packed, in the rows that `packed_rows` lists."""
    counts = cdiv(segments.kv_lens, PAGE_SIZE)
    if metadata.spec.layout is Layout.PAGED:
        return padded_table(segments.page_ids(metadata, PAGE_SIZE), counts, width)
    firsts = indptr(cdiv(metadata.kv_lens, PAGE_SIZE))[segments.sequences]
    ids = ragged_arange(firsts + segments.first_keys // PAGE_SIZE, counts)
    return padded_table(ids, counts, width)


def packed_rows(kv_lens: Ints) -> Ints:
    """The rows of packed keys that fill whole pages. A last page's tail repeats its last key."""
    starts, slots = indptr(kv_lens), cdiv(kv_lens, PAGE_SIZE) * PAGE_SIZE
    return np.minimum(ragged_arange(starts[:-1], slots), (starts[1:] - 1).repeat(slots))

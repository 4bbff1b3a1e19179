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
    to_device,
)

PAGE_SIZE = 128


def as_pages(store: torch.Tensor) -> torch.Tensor:
    """A view, `[pages, PAGE_SIZE, kv_heads, size]`. A larger cache block is several pages."""
    return store.view(-1, PAGE_SIZE, *store.shape[-2:])


def paged_segments(metadata: AttentionMetadata) -> Segments:
    """A chunk, if the spec has one, must be a whole number of pages."""
    return Segments.of(metadata).by_chunk(metadata).in_window(metadata, PAGE_SIZE)


def page_table(
    metadata: AttentionMetadata, segments: Segments, width: int | None = None
) -> torch.Tensor:
    """int32, on the device: each segment's pages in the cache or, if packed, in `packed_rows`."""
    counts, firsts = cdiv(segments.kv_lens, PAGE_SIZE), segments.first_keys // PAGE_SIZE
    if metadata.spec.layout is Layout.PACKED:
        firsts = firsts + indptr(cdiv(metadata.kv_lens, PAGE_SIZE))[segments.sequences]
        ids = ragged_arange(firsts, counts)
    elif not metadata.has_device_values:
        ids = segments.page_ids(metadata, PAGE_SIZE)
    else:
        columns = padded_table(ragged_arange(firsts, counts), counts, width)
        return page_ids(metadata, segments.sequences[:, None], columns)
    return to_device(padded_table(ids, counts, width), metadata.device)


def page_ids(metadata: AttentionMetadata, sequences: Ints, columns: Ints) -> torch.Tensor:
    """int32, on the device, wherever the block tables are. The two indices broadcast."""
    parts = metadata.block_size // PAGE_SIZE
    ids = metadata.block_ids(sequences, columns // parts)
    return (ids if parts == 1 else ids * parts + to_device(columns % parts, ids.device)).int()


def inside_cache(metadata: AttentionMetadata, table: torch.Tensor, pages: int) -> torch.Tensor:
    """No operator checks an id, and the host has not seen those of a table on the device."""
    return table.clamp(0, pages - 1) if metadata.has_device_values else table


def packed_rows(kv_lens: Ints) -> Ints:
    """The rows of packed keys that fill whole pages. A last page's tail repeats its last key."""
    starts, slots = indptr(kv_lens), cdiv(kv_lens, PAGE_SIZE) * PAGE_SIZE
    return np.minimum(ragged_arange(starts[:-1], slots), (starts[1:] - 1).repeat(slots))

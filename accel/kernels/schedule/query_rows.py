"""What spans and trees need to know of each row of q. Rows that no sequence owns hold anything."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch

from accel.attn.batch import Span
from accel.attn.metadata import AttentionMetadata
from accel.attn.spec import AttentionSpec
from accel.utils.index import Ints, ragged_arange
from accel.utils.tensors import to_device

SPAN_START, SPAN_END, QUERY_INDEX = range(3)  # the last is among the sequence's own queries
QUERY_INTS = 4
NO_SPAN_START, NO_SPAN_END = 1 << 30, 0  # which a minimum and a maximum ignore


def has_query_rows(spec: AttentionSpec) -> bool:
    return spec.has_spans or spec.has_mask


def fill_on_host(metadata: AttentionMetadata, rows: Ints) -> None:
    """`rows` is `[total_queries, QUERY_INTS]`."""
    rows[:, :QUERY_INDEX] = NO_SPAN_START, NO_SPAN_END
    rows[:, QUERY_INDEX] = ragged_arange(0, metadata.query_lens)
    if metadata.spans is not None and metadata.device_kv_lens is None:
        sequences = metadata.query_sequences
        positions = (metadata.kv_lens - metadata.query_lens)[sequences] + rows[:, QUERY_INDEX]
        starts, ends = metadata.spans.around(sequences, positions)
        inside = (ends > positions).nonzero()[0]
        rows[inside, SPAN_START], rows[inside, SPAN_END] = starts[inside], ends[inside]


def add_spans_on_device(metadata: AttentionMetadata, rows: torch.Tensor) -> None:
    """For positions that follow from `device_kv_lens`."""
    assert metadata.spans is not None
    positions = metadata.positions[: len(rows)]
    sequences = to_device(metadata.query_sequences, metadata.device)
    starts, ends = metadata.spans.around(sequences, positions)
    rows[:, SPAN_START] = torch.where(ends > positions, starts, NO_SPAN_START)
    rows[:, SPAN_END] = torch.where(ends > positions, ends, NO_SPAN_END)


def span_table(spans: Sequence[Sequence[Span]]) -> Ints:
    """Where each sequence's spans begin in this table, then its length, then the spans."""
    firsts = np.cumsum([len(spans) + 1, *(2 * len(own) for own in spans)])
    return np.array([*firsts.tolist(), *chain.from_iterable(chain.from_iterable(spans))], np.int32)

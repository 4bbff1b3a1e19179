"""One call of the fused inference attention operator (FIA), in its packed layout."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from accel import AttentionSpec
from accel.plugin import Result, Segments, add_sinks, cdiv, indptr
from accel_npu import masks
from accel_npu.backends.pages import PAGE_SIZE, as_pages
from accel_npu.device.vendor import torch_npu

MAX_SEQUENCES = 4096
SINK_HEAD_SIZES = 64, 128
LATENT_SIZE, ROPE_SIZE = 512, 64  # the two parts of a latent key
OPERATOR = "npu_fused_infer_attention_score"
V2_NAMES = {
    "actual_seq_lengths": "actual_seq_qlen",
    "actual_seq_lengths_kv": "actual_seq_kvlen",
    "num_heads": "num_query_heads",
    "scale": "softmax_scale",
    "softmax_lse_flag": "return_softmax_lse",
}


@dataclass(frozen=True, kw_only=True)
class Lengths:
    query_ends: list[int]  # cumulative
    keys: list[int]  # with a table, each sequence's whole context; without one, cumulative
    table: torch.Tensor | None = None
    listed_pages: int = 0  # by all rows of the table. FIA refuses a cache that has fewer.

    @classmethod
    def paged(cls, segments: Segments, table: torch.Tensor) -> Self:
        return cls(
            query_ends=segments.query_lens.cumsum().tolist(),
            keys=segments.kv_lens.tolist(),
            table=table,
            listed_pages=int(cdiv(segments.kv_lens, PAGE_SIZE).sum()),
        )

    def split(self, pages: int) -> Iterator[tuple[slice, "Lengths"]]:
        """Runs of sequences that list at most `pages`, or are just one, with their query rows."""
        assert self.table is not None
        listed, rows = indptr(cdiv(np.array(self.keys), PAGE_SIZE)), [0, *self.query_ends]
        first = 0
        while first < len(self.keys):
            end = max(int(listed.searchsorted(listed[first] + pages, "right")) - 1, first + 1)
            part = Lengths(
                query_ends=[row - rows[first] for row in self.query_ends[first:end]],
                keys=self.keys[first:end],
                table=self.table[first:end],
                listed_pages=int(listed[end] - listed[first]),
            )
            yield slice(rows[first], rows[end]), part
            first = end


class FiaCall:
    """The operator that suits these sinks, and its arguments."""

    def __init__(
        self, spec: AttentionSpec, mask: torch.Tensor | None, sinks: torch.Tensor | None
    ) -> None:
        self._spec, self._mask, self._sinks = spec, mask, sinks
        # v2 takes only bfloat16 sinks, and the vendor does not say whether its lse counts them.
        # Others are added afterwards, not rounded.
        self._is_v2 = (
            sinks is not None
            and sinks.dtype is spec.dtype is torch.bfloat16
            and spec.head_size in SINK_HEAD_SIZES
            and not spec.return_lse
        )
        self.name = f"{OPERATOR}_v2" if self._is_v2 else OPERATOR
        self.needs_lse = spec.return_lse or (sinks is not None and not self._is_v2)
        if sinks is not None and self._is_v2:
            self._sinks = sinks.contiguous()

    def __call__(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, lens: Lengths, **ropes: Any
    ) -> Result:
        operator = getattr(torch_npu(), self.name)
        return self.finish(*operator(q, k, v, **self.options(lens), **ropes))

    def options(self, lens: Lengths) -> dict[str, Any]:
        spec = self._spec
        mode, left, right = masks.sparse_mode(spec)
        options = {
            "input_layout": "TND",
            "actual_seq_lengths": lens.query_ends,
            "actual_seq_lengths_kv": lens.keys,
            "block_table": lens.table,
            "block_size": 0 if lens.table is None else PAGE_SIZE,
            "num_heads": spec.num_heads,
            "num_key_value_heads": spec.num_kv_heads,
            "scale": spec.scale,
            "atten_mask": self._mask,
            "sparse_mode": mode,
            "pre_tokens": left,
            "next_tokens": right,
            "softmax_lse_flag": self.needs_lse,
        }
        if not self._is_v2:
            return options
        renamed = {V2_NAMES.get(name, name): value for name, value in options.items()}
        return renamed | {"learnable_sink": self._sinks}

    def finish(self, out: torch.Tensor, lse: torch.Tensor) -> Result:
        if not self.needs_lse:
            return out, None
        lse = lse.squeeze(-1)
        return (out, lse) if self._sinks is None else add_sinks(out, lse, self._sinks)


def as_fia_cache(store: torch.Tensor) -> torch.Tensor:
    """A view with three axes: FIA would read a fourth as heads before tokens."""
    return as_pages(store).flatten(2)


def split_latent(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Copies of the latent and the rotary columns, which the operators take as two tensors."""
    return rows[..., :LATENT_SIZE].contiguous(), rows[..., LATENT_SIZE:].contiguous()

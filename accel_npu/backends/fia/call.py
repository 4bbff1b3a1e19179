"""One call of the fused inference attention operator (FIA), in its packed layout."""

from dataclasses import dataclass
from typing import Any

import torch

from accel import AttentionSpec
from accel.plugin import Result, add_sinks
from accel_npu import masks
from accel_npu.backends.pages import PAGE_SIZE, as_pages
from accel_npu.device.vendor import torch_npu

MAX_SEQUENCES = 4096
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
            and not spec.return_lse
        )
        self.name = f"{OPERATOR}_v2" if self._is_v2 else OPERATOR
        self.needs_lse = spec.return_lse or (sinks is not None and not self._is_v2)
        if sinks is not None and self._is_v2:
            self._sinks = sinks.contiguous()

    def __call__(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, lens: Lengths) -> Result:
        return self.finish(*getattr(torch_npu(), self.name)(q, k, v, **self.options(lens)))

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

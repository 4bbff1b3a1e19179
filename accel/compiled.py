"""`accel.attention` as a custom operator. It is imported only under `torch.compile`."""

from typing import Any

from accel.attn.inputs import AttentionInputs
from accel.attn.traced import Pair, as_pair, dense_operator
from accel.dense import layers_for


def _eagerly(q: Any, k: Any, v: Any, mask: Any, sinks: Any, *options: Any) -> Pair:
    return as_pair(layers_for(*options).run(AttentionInputs(q, k, v, mask, sinks)))


attention = dense_operator(
    "accel::attention",
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, "
    "bool causal, float? scale, SymInt? window, float? softcap, bool return_lse, str? backend",
    _eagerly,
)

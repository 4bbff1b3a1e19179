"""`accel.attention` as a custom operator. It is imported only under `torch.compile`."""

from typing import Any

from accel.attn.traced import Pair, as_pair, dense_operator, inputs_from
from accel.attn.traced import tensors_of as tensors_of
from accel.dense import layers_for


def _eagerly(*arguments: Any) -> Pair:
    inputs, options = inputs_from(*arguments)
    return as_pair(layers_for(*options).run(inputs))


attention = dense_operator(
    "accel::attention",
    "bool causal, float? scale, SymInt? window, float? softcap, bool return_lse, str? backend, "
    "SymInt? chunk, SymInt? sparse_block, bool latent, SymInt? value_head_size, "
    "ScalarType? matmul_dtype",
    _eagerly,
)

"""Dense attention in one line."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from accel.attn.backend import AttentionBackend
from accel.attn.inputs import AttentionInputs
from accel.dense import layers_for


def attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    *,
    causal: bool = False,
    mask: torch.Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> Any:
    """Attention on the tensors' own device, by the best backend there or the named one.

    Args:
        q: `[batch, queries, heads, size]`.
        k, v: `[batch, keys, kv_heads, size]`.
        causal: aligned at the end, unlike torch's `is_causal`: the last query sees every key.
        mask: broadcasts to `[batch, heads, queries, keys]`. True attends; a float is added.
        scale: `size ** -0.5` by default.
        window: a query sees keys less than this far from its own position.
        softcap: scores become `softcap * tanh(score / softcap)`.
        sinks: `[heads]`: one more logit per head in the denominator.

    Returns:
        The output, `[batch, queries, heads, value size]`; with `return_lse`, `(output, lse)`.
    """
    if is_dynamo_compiling():  # tracing would bypass every cache, and detect the platform anew
        from accel import compiled

        options = causal, scale, window, softcap, return_lse, backend
        out, lse = compiled.attention(q, k, v, mask, sinks, *options)
        return (out, lse) if return_lse else out
    layers = layers_for(causal, scale, window, softcap, return_lse, backend)
    return layers.run(AttentionInputs(q, k, v, mask, sinks))


def backend_for(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    sinks: torch.Tensor | None,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    return_lse: bool,
    name: str | None,
) -> AttentionBackend:
    """The backend whose spec these arguments spell. Each spec's is made once."""
    layers = layers_for(causal, scale, window, softcap, return_lse, name)
    return layers.backend_for(AttentionInputs(q, k, v, mask, sinks))

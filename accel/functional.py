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
    v: torch.Tensor | None,
    *,
    causal: bool = False,
    mask: torch.Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
    chunk: int | None = None,
    alibi_slopes: torch.Tensor | None = None,
    key_indices: torch.Tensor | None = None,
    block_mask: torch.Tensor | None = None,
    sparse_block: int | None = None,
    latent: bool = False,
    value_head_size: int | None = None,
    matmul_dtype: torch.dtype | None = None,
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
        chunk: a causal query sees only the keys of its own chunk of this many positions.
        alibi_slopes: float32 `[heads]`. `-slope * distance` is added to the scores.
        key_indices: int32 `[batch, queries, k]`: the only keys that each query may see.
        block_mask: boolean; broadcasts to `[batch, heads, query blocks, key blocks]`.
        sparse_block: the tokens in each of those blocks, 64 or 128.
        latent: `v` is `None`, and the values are the keys.
        value_head_size: makes the call latent, with this many of a key's first columns as value.
        matmul_dtype: `torch.float8_e4m3fn` permits 8-bit products.

    Returns:
        The output, `[batch, queries, heads, value size]`; with `return_lse`, `(output, lse)`.
    """
    value: Any = v  # a latent call's is filled in after the checks
    inputs = AttentionInputs(
        q, k, value, mask, sinks, None, None, key_indices, alibi_slopes, block_mask
    )
    options = (
        causal,
        scale,
        window,
        softcap,
        return_lse,
        backend,
        chunk,
        sparse_block,
        latent,
        value_head_size,
        matmul_dtype,
    )
    if is_dynamo_compiling():  # tracing would bypass every cache, and detect the platform anew
        from accel import compiled

        out, lse = compiled.attention(*compiled.tensors_of(inputs), *options)
        return (out, lse) if return_lse else out
    return layers_for(*options).run(inputs)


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
    **optional: Any,
) -> AttentionBackend:
    """The backend whose spec these arguments spell. Each spec's is made once."""
    layers = layers_for(
        causal, scale, window, softcap, return_lse, name, None, None, False, None, None
    )
    return layers.backend_for(AttentionInputs(q, k, v, mask, sinks, **optional))

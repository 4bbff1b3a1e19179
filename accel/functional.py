"""Dense attention in one line."""

from functools import lru_cache
from typing import Any

import torch

from accel import settings
from accel.attn import checks, scalars
from accel.attn.backend import AttentionBackend
from accel.attn.spec import AttentionSpec, AttentionType
from accel.attn.tensors import wants_grad
from accel.errors import InvalidInputError
from accel.platform.detection import platform_of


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
    chosen = backend_for(q, k, v, mask, sinks, causal, scale, window, softcap, return_lse, backend)
    return chosen.run(q, k, v, mask, sinks=sinks)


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
    try:
        _, _, heads, size = q.shape
        _, _, kv_heads, value_size = v.shape
        return _backend(
            (q.device, q.dtype, heads, kv_heads, size, value_size),
            mask is not None,
            sinks is not None,
            wants_grad(q, k, v, mask, sinks),
            causal,
            scale,
            window,
            softcap,
            return_lse,
            name,
            None if name else settings.read(settings.ATTENTION_BACKEND),
        )
    except (AttributeError, TypeError, ValueError) as error:
        # Checked only now, to keep the usual call short.
        checks.check_axes("q", q, 4, checks.QUERY_AXES)
        checks.check_axes("k", k, 4, checks.KEY_AXES)
        checks.check_axes("v", v, 4, checks.KEY_AXES)
        for label, tensor in (("mask", mask), ("sinks", sinks)):
            if tensor is not None:
                checks.check_is_tensor(label, tensor)
        if isinstance(error, TypeError) and "unhashable" in str(error):
            raise InvalidInputError(f"options must be single values ({error})") from error
        raise


@lru_cache(1024, typed=True)
def _backend(
    form: tuple[torch.device, torch.dtype, int, int, int, int],
    has_mask: bool,
    has_sinks: bool,
    requires_grad: bool,
    causal: bool,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    return_lse: bool,
    name: str | None,
    name_in_environment: str | None,  # only part of the key: the platform reads it itself
) -> AttentionBackend:
    device, dtype, heads, kv_heads, size, value_size = form
    is_causal = scalars.flag("causal", causal)
    spec = AttentionSpec(
        attn_type=AttentionType.DECODER if is_causal else AttentionType.ENCODER,
        layout="dense",
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_size=size,
        value_head_size=value_size,
        dtype=dtype,
        scale=scale,
        window=window,
        softcap=softcap,
        has_mask=has_mask,
        has_sinks=has_sinks,
        return_lse=return_lse,
        requires_grad=requires_grad,
    )
    return platform_of(device).get_attn_backend(spec, name, device)

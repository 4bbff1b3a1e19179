"""Dense attention in one line."""

from collections.abc import Hashable
from functools import lru_cache, partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from accel import settings
from accel.attn import checks, scalars
from accel.attn.backend import AttentionBackend, CheckedCall
from accel.attn.spec import AttentionSpec, AttentionType
from accel.attn.tensors import wants_grad
from accel.errors import InvalidInputError
from accel.platform.detection import platform_of

REMEMBERED_CALLS = 1024
_forced_backend = settings.watcher(settings.ATTENTION_BACKEND)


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
        from accel.attn import compiled

        options = causal, scale, window, softcap, return_lse, backend
        out, lse = compiled.attention(q, k, v, mask, sinks, *options)
        return (out, lse) if return_lse else out
    try:
        layers = _backend(causal, scale, window, softcap, return_lse, backend, _forced_backend())
    except TypeError as error:
        raise _not_single(error) from error
    form = checks.form_of(q, k, v, mask, sinks, None)
    call = layers.calls.get(form)
    if call is None:
        call = layers.backend_for(q, k, v, mask, sinks)._checked_call(q, k, v, mask, sinks, None)
        if len(layers.calls) >= REMEMBERED_CALLS:
            layers.calls.clear()
        layers.calls[form] = call
    return call(q, k, v, mask, sinks, None)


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
        layers = _backend(causal, scale, window, softcap, return_lse, name, _forced_backend())
    except TypeError as error:
        raise _not_single(error) from error
    return layers.backend_for(q, k, v, mask, sinks)


class _Layers:
    """The backends, and their checked calls, for one set of options."""

    def __init__(
        self,
        causal: bool,
        scale: float | None,
        window: int | None,
        softcap: float | None,
        return_lse: bool,
        name: str | None,
        name_in_environment: Hashable,  # only part of the key: the platform reads it itself
    ) -> None:
        is_causal = scalars.flag("causal", causal)
        self._spec = partial(
            AttentionSpec,
            attn_type=AttentionType.DECODER if is_causal else AttentionType.ENCODER,
            layout="dense",
            scale=scale,
            window=window,
            softcap=softcap,
            return_lse=return_lse,
        )
        self._name = name
        self._made: dict[Hashable, AttentionBackend] = {}
        self.calls: dict[Hashable, CheckedCall] = {}

    def backend_for(
        self,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        mask: torch.Tensor | None,
        sinks: torch.Tensor | None,
    ) -> AttentionBackend:
        try:
            (_, _, heads, size), (_, _, kv_heads, value_size) = q.shape, v.shape
            needs = mask is not None, sinks is not None, wants_grad(q, k, v, mask, sinks)
            key = q.device, q.dtype, heads, kv_heads, size, value_size, needs
            return self._made[key]
        except (AttributeError, KeyError, RuntimeError, ValueError):
            pass  # the first call of its kind, or a malformed one
        checks.check_axes("q", q, 4, checks.QUERY_AXES)
        checks.check_axes("k", k, 4, checks.KEY_AXES)
        checks.check_axes("v", v, 4, checks.KEY_AXES)
        for label, tensor in (("mask", mask), ("sinks", sinks)):
            if tensor is not None:
                checks.check_is_tensor(label, tensor)
        spec = self._spec(
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_size=size,
            value_head_size=value_size,
            dtype=q.dtype,
            has_mask=needs[0],
            has_sinks=needs[1],
            requires_grad=needs[2],
        )
        self._made[key] = platform_of(q.device).get_attn_backend(spec, self._name, q.device)
        return self._made[key]


# Typed, because True, 1 and 1.0 are equal keys but not equally valid.
_backend = lru_cache(256, typed=True)(_Layers)


def _not_single(error: TypeError) -> InvalidInputError:
    return InvalidInputError(
        f"causal, scale, window, softcap, return_lse and backend take single values ({error})"
    )

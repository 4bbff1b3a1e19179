"""torch's `scaled_dot_product_attention`, served by accel."""

import math
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from accel.errors import InvalidInputError, UnsupportedError
from accel.functional import attention
from accel.utils import checks, validate


def scaled_dot_product_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> torch.Tensor:
    """As torch's: tensors are `[..., heads, tokens, size]`, and `is_causal` aligns at the start.

    Dropout is refused.
    """
    if dropout_p:
        raise UnsupportedError(f"dropout_p is {dropout_p}, and accel has no attention dropout")
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        checks.check_is_tensor(name, tensor)
        if tensor.ndim < 2:
            raise InvalidInputError(
                f"{name} is shaped {list(tensor.shape)}; expected [..., tokens, size]"
            )
    rank = max(query.ndim, key.ndim, value.ndim)
    q, k, v, leading = _batched(*_autocast(query, key, value), enable_gqa)
    queries, keys = q.shape[1], k.shape[1]
    mask = attn_mask
    if mask is not None:
        checks.check_is_tensor("attn_mask", mask)
        mask = _flat_batch(mask, leading) if len(leading) > 1 and mask.ndim > 3 else mask

    if not validate.flag("is_causal", is_causal):
        out = attention(q, k, v, mask=mask, scale=scale)
    else:
        # No query sees a key past the square, and each query past it sees every key.
        side = min(queries, keys)
        square = q[:, :side], k[:, :side], v[:, :side]
        out = attention(*square, causal=True, mask=_part(mask, 0, side, side), scale=scale)
        if queries > side:
            rest = attention(q[:, side:], k, v, mask=_part(mask, side, queries, keys), scale=scale)
            out = torch.cat([out, rest], 1)
    result: torch.Tensor = out.transpose(1, 2)
    return result if rank == 4 else result.reshape((*leading, *result.shape[1:])[-rank:])


def _autocast(*tensors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    device = tensors[0].device.type
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        tensors = tuple(x if x.dtype is torch.float64 else x.to(dtype) for x in tensors)
    return tensors[0], tensors[1], tensors[2]


def _batched(q: Any, k: Any, v: Any, enable_gqa: bool) -> tuple[Any, Any, Any, tuple[int, ...]]:
    """In accel's layout, and the axes before the heads, which became one."""
    if not (q.ndim == k.ndim == v.ndim == 4 and q.shape[0] == k.shape[0] == v.shape[0]):
        q, k, v = (x[(None,) * (4 - x.ndim)] for x in (q, k, v))
        try:
            leading = tuple(torch.broadcast_shapes(*(x.shape[:-3] for x in (q, k, v))))
        except RuntimeError as error:
            raise InvalidInputError(f"query, key and value do not broadcast: {error}") from None
        q, k, v = (_flat_batch(x, leading) for x in (q, k, v))
    else:
        leading = (q.shape[0],)
    counts = q.shape[1], k.shape[1], v.shape[1]
    if counts[0] != counts[1] or counts[1] != counts[2]:
        heads, kv_heads = max(counts), math.lcm(*counts[1:])
        is_grouped = enable_gqa and kv_heads and counts[0] % kv_heads == 0
        if not is_grouped and not set(counts) <= {1, heads}:
            raise InvalidInputError(
                f"query, key and value have {counts} heads; they must be equal or 1, or with "
                "enable_gqa=True divide the query's"
            )
        q = q.expand(-1, heads, -1, -1)
        k, v = (
            x if x.shape[1] == kv_heads else x.repeat_interleave(kv_heads // x.shape[1], 1)
            for x in (k, v)
        )
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), leading


def _flat_batch(x: torch.Tensor, leading: tuple[int, ...]) -> torch.Tensor:
    try:
        return x.expand(*leading, -1, -1, -1).flatten(0, -4)
    except RuntimeError:
        raise InvalidInputError(
            f"{list(x.shape)} does not broadcast to a batch of {list(leading)}"
        ) from None


def _part(mask: torch.Tensor | None, first: int, end: int, keys: int) -> torch.Tensor | None:
    if mask is None:
        return None
    mask = mask[(None,) * (2 - mask.ndim)]
    return (mask if mask.shape[-2] == 1 else mask[..., first:end, :])[..., :keys]


class override_sdpa(TorchFunctionMode):
    """Within `with accel.override_sdpa():`, this thread's calls of torch's attention go to accel.

    Nothing is patched. `calls` counts them.
    """

    calls = 0

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.scaled_dot_product_attention:
            func = self._counted
        elif func is F.multi_head_attention_forward:  # torch hides the calls made inside it
            func = _rebound(func, self._counted)
        return func(*args, **kwargs or {})

    def _counted(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        self.calls += 1
        return scaled_dot_product_attention(*args, **kwargs)


def _rebound(function: Any, attend: Callable[..., Any]) -> Callable[..., Any]:
    scope = function.__globals__ | {"scaled_dot_product_attention": attend}
    return types.FunctionType(function.__code__, scope, None, function.__defaults__)

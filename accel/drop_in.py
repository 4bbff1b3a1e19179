"""torch's `scaled_dot_product_attention`, served by accel."""

import inspect
import math
import types
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch._C._autograd import _top_saved_tensors_default_hooks
from torch.compiler import is_dynamo_compiling
from torch.nn.attention import SDPBackend
from torch.overrides import TorchFunctionMode

from accel.errors import InvalidInputError, UnsupportedError
from accel.functional import attention
from accel.utils import checks, validate

_KERNELS = {kernel.value: name for name, kernel in SDPBackend.__members__.items()}
# Dynamo traces these as methods, but fails inside them when they are called as functions.
_PYTHON_METHODS = tuple(
    each for name, each in vars(torch.Tensor).items() if inspect.isfunction(each) and name[0] != "_"
)
# A copy of torch's function that runs its own body, though an override is active.
_multi_head_attention = types.FunctionType(
    F.multi_head_attention_forward.__code__,
    vars(F) | {"has_torch_function": lambda tensors: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)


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
    return _sdpa(
        None, query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _sdpa(
    matmul_dtype: torch.dtype | None,
    /,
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
    if dropout_p:
        raise UnsupportedError(f"dropout_p is {dropout_p}, and accel has no attention dropout")
    _check_shapes(query, key, value)
    mask, at_start, at_end = attn_mask, validate.flag("is_causal", is_causal), False
    if _is_causal_bias(mask):
        at_end = _aligns_at_end(mask, at_start, query.shape[-2], key.shape[-2])
        mask, at_start = None, not at_end
    if mask is not None:
        checks.check_is_tensor("attn_mask", mask)
    if isinstance(scale, torch.Tensor):
        if scale.ndim or scale.requires_grad:
            raise InvalidInputError("a tensor as scale must have no axes, and not require grad")
        scale = float(scale)

    query, key, value = _autocast(query, key, value)
    rank = max(query.ndim, key.ndim, value.ndim)
    q, k, v, leading = _batched(query, key, value, enable_gqa)
    flat = mask
    if mask is not None and len(leading) > 1 and mask.ndim > 3:
        flat = _flat_batch(mask, leading)
    if not (q.shape[2] and v.shape[3]):  # an empty result, which stays in the autograd graph
        out = (q.sum(3, keepdim=True) + k.sum() + v.sum((1, 2), keepdim=True)).to(q.dtype)
    elif at_start:
        out = _causal_from_start(q, k, v, flat, scale=scale, matmul_dtype=matmul_dtype)
    else:
        out = attention(q, k, v, causal=at_end, mask=flat, scale=scale, matmul_dtype=matmul_dtype)
    out = out.transpose(1, 2)
    if rank != 4:
        return out.reshape((*leading, *out.shape[1:])[-rank:]).contiguous()
    return _laid_out(out, query, _torchs_kernel(query, key, value, mask, at_start, enable_gqa))


def _check_shapes(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        checks.check_is_tensor(name, tensor)
        if tensor.ndim < 2:
            raise InvalidInputError(
                f"{name} is shaped {list(tensor.shape)}; expected [..., tokens, size]"
            )
    if key.shape[-2] != value.shape[-2]:
        raise InvalidInputError(f"there are {key.shape[-2]} keys, but {value.shape[-2]} values")


def _is_causal_bias(mask: object) -> bool:
    if mask is None or type(mask) is torch.Tensor:
        return False
    from torch.nn.attention.bias import CausalBias  # late, since it imports Dynamo

    return isinstance(mask, CausalBias)


def _aligns_at_end(bias: Any, is_causal: bool, queries: int, keys: int) -> bool:
    if is_causal:
        raise InvalidInputError("attn_mask is a CausalBias, so leave is_causal out")
    if not hasattr(bias, "variant"):
        raise InvalidInputError("attn_mask was computed from a CausalBias; pass the bias itself")
    if bias.variant.name == "UPPER_LEFT" or bias.seq_len_q == bias.seq_len_kv:
        return False  # torch reads both as is_causal=True, whatever their size
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        raise InvalidInputError(
            f"attn_mask is causal_lower_right({bias.seq_len_q}, {bias.seq_len_kv}), but there are "
            f"{queries} queries and {keys} keys"
        )
    return True


def _causal_from_start(q: Any, k: Any, v: Any, mask: Any, **options: Any) -> Any:
    """No query sees a key past the square, and each query past it sees every key."""
    queries, keys = q.shape[1], k.shape[1]
    if mask is not None:
        mask = mask[(None,) * (2 - mask.ndim)]
        if mask.shape[-2] not in (1, queries) or mask.shape[-1] not in (1, keys):
            raise InvalidInputError(
                f"attn_mask is shaped {list(mask.shape)}, which does not broadcast to "
                f"{queries} queries and {keys} keys"
            )
    side = min(queries, keys)
    square = q[:, :side], k[:, :side], v[:, :side]
    out = attention(*square, causal=True, mask=_part(mask, 0, side, side), **options)
    if queries == side:
        return out
    rest = attention(q[:, side:], k, v, mask=_part(mask, side, queries, keys), **options)
    return torch.cat([out, rest], 1)


def _torchs_kernel(q: Any, k: Any, v: Any, mask: Any, is_causal: bool, enable_gqa: bool) -> str:
    """The kernel that torch would run, which decides the strides of its output."""
    if not is_dynamo_compiling() and q.device.type in ("cpu", "cuda"):
        with suppress(RuntimeError):  # no kernel of torch's takes the call
            choice = torch._fused_sdp_choice(q, k, v, mask, 0.0, is_causal, enable_gqa=enable_gqa)
            return _KERNELS[choice]
    is_fused = q.ndim == k.ndim == v.ndim and q.stride(-1) == 1 and k.shape == v.shape
    is_fused = is_fused and q.shape[0] == k.shape[0] and (enable_gqa or q.shape[1] == k.shape[1])
    return "FLASH_ATTENTION" if is_fused else "MATH"


def _laid_out(out: torch.Tensor, query: torch.Tensor, kernel: str) -> torch.Tensor:
    """With the axes in the order in memory that this kernel gives, so that the same views work."""
    if kernel == "MATH" or out.shape[:3] != query.shape[:3]:
        return out.contiguous()
    if kernel == "EFFICIENT_ATTENTION" or query.transpose(1, 2).is_contiguous():
        return out.transpose(1, 2).contiguous().transpose(1, 2)
    return torch.empty_like(query).copy_(out) if out.shape == query.shape else out.contiguous()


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
        heads, kv_heads = max(counts) if all(counts) else 0, math.lcm(*counts[1:])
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
    return (mask if mask.shape[-2] == 1 else mask[..., first:end, :])[..., :keys]


class override_sdpa(TorchFunctionMode):
    """Within `with accel.override_sdpa():`, this thread's calls of torch's attention go to accel.

    Nothing is patched. `calls` counts them.
    """

    _matmul_dtype: torch.dtype | None = None

    def __init__(self) -> None:
        super().__init__()
        self._outer_checkpoint = _open_checkpoint()
        self.calls = 0

    @property
    def calls(self) -> int:
        return self._eager_calls + int(self._compiled_calls)

    @calls.setter
    def calls(self, count: int) -> None:
        # Compiled code counts in a tensor, since it would compile again for each new integer.
        self._eager_calls, self._compiled_calls = count, torch.tensor(0, device="cpu")

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.scaled_dot_product_attention:
            self._count()
            self._follow_into_recomputation()
            return _sdpa(self._matmul_dtype, *args, **kwargs or {})
        if func is F.multi_head_attention_forward:  # torch hides the calls made inside it
            with self:
                return _multi_head_attention(*args, **kwargs or {})
        if is_dynamo_compiling() and func in _PYTHON_METHODS:
            return getattr(args[0], func.__name__)(*args[1:], **kwargs or {})
        return func(*args, **kwargs or {})

    def _count(self) -> None:
        if is_dynamo_compiling():
            self._compiled_calls.add_(1)
        else:
            self._eager_calls += 1

    def _follow_into_recomputation(self) -> None:
        """A checkpoint runs its function again in the backward pass, and must save alike.

        One that was opened before this override enters the override again by itself.
        """
        frame = _open_checkpoint()
        is_inner = frame is not None and frame is not self._outer_checkpoint
        if is_inner and not isinstance(frame.recompute_fn, _Overridden):
            frame.recompute_fn = _Overridden(frame.recompute_fn)
            frame.recompute_fn.matmul_dtype = self._matmul_dtype


class _Overridden(partial[Any]):
    matmul_dtype: torch.dtype | None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        mode = override_sdpa()
        mode._matmul_dtype = self.matmul_dtype
        with mode:
            return super().__call__(*args, **kwargs)


def _open_checkpoint() -> Any:
    """The frame of the non-reentrant checkpoint that now receives saved tensors, if one does."""
    hooks = None if is_dynamo_compiling() else _top_saved_tensors_default_hooks(False)
    if hooks is None or getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        return None
    return inspect.getclosurevars(inspect.unwrap(hooks[0])).nonlocals.get("frame")

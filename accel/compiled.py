"""Attention as custom operators, which is how `torch.compile` sees it. Imported only then."""

from typing import Any

import torch
from torch import Tensor

import accel
from accel.attn.cache import KVCache
from accel.attn.handles import owner_of

Pair = tuple[Tensor, Tensor]  # the second is empty without `return_lse`


def _pair(result: Any) -> Pair:
    return result if isinstance(result, tuple) else (result, result.new_empty(0).float())


def _empty_pair(q: Tensor, value_size: int, return_lse: bool) -> Pair:
    lse = q.new_empty(q.shape[:-1] if return_lse else 0, dtype=torch.float32)
    return q.new_empty(*q.shape[:-1], value_size), lse


def _eagerly(q: Any, k: Any, v: Any, mask: Any, sinks: Any, *options: Any) -> Pair:
    names = "causal", "scale", "window", "softcap", "return_lse", "backend"
    given = dict(zip(names, options, strict=True))
    return _pair(accel.attention(q, k, v, mask=mask, sinks=sinks, **given))


_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, "
    "bool causal, float? scale, SymInt? window, float? softcap, bool return_lse, str? backend"
)


@torch.library.custom_op(
    "accel::attention", mutates_args=(), schema=f"({_INPUTS}) -> (Tensor, Tensor)"
)
def attention(*inputs: Any) -> Pair:
    with torch.no_grad():
        return _eagerly(*inputs)


@attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *others: Any) -> Pair:
    return _empty_pair(q, v.shape[-1], return_lse=others[-2])


@torch.library.custom_op(
    "accel::attention_backward",
    mutates_args=(),
    schema=f"(Tensor d_out, Tensor d_lse, int[] wanted, {_INPUTS}) -> Tensor[]",
)
def attention_backward(d_out: Tensor, d_lse: Tensor, wanted: list[int], *inputs: Any) -> Any:
    """Runs the forward pass again, through a backend that has gradients."""
    keys = torch._C.DispatchKey  # an operator's body runs with autograd switched off
    with (
        torch._C._SetExcludeDispatchKeyGuard(keys.AutogradFunctionality, False),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        leaves = [
            x.detach().requires_grad_(i in wanted) if torch.is_tensor(x) else x
            for i, x in enumerate(inputs)
        ]
        pairs = zip(_eagerly(*leaves), (d_out, d_lse), strict=True)
        total: Any = sum((result * grad).sum() for result, grad in pairs)
        grads = torch.autograd.grad(total, [leaves[i] for i in wanted], materialize_grads=True)
    return [grad.clone(memory_format=torch.contiguous_format) for grad in grads]


@attention_backward.register_fake
def _(d_out: Tensor, d_lse: Tensor, wanted: list[int], *inputs: Any) -> list[Tensor]:
    return [inputs[i].new_empty(inputs[i].shape) for i in wanted]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Pair) -> None:
    ctx.save_for_backward(*inputs[:5])
    ctx.options = inputs[5:]


def _backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Any, ...]:
    wanted = [i for i, is_needed in enumerate(ctx.needs_input_grad) if is_needed]
    grads = iter(attention_backward(d_out, d_lse, wanted, *ctx.saved_tensors, *ctx.options))
    return tuple(next(grads) if is_needed else None for is_needed in ctx.needs_input_grad)


attention.register_autograd(_backward, setup_context=_save)


@torch.library.custom_op("accel::run_plan", mutates_args=("keys", "values"))
def run_plan(
    handle: Tensor,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    keys: Tensor | None,
    values: Tensor | None,
    sinks: Tensor | None,
    value_size: int,
    return_lse: bool,
) -> tuple[Tensor, Tensor]:
    """The plan comes as a number in a tensor, so that another plan is no reason to recompile."""
    cache = None if keys is None or values is None else KVCache(keys, values)
    return _pair(owner_of(handle).run(q, k, v, cache, sinks=sinks))


@run_plan.register_fake
def _(handle: Tensor, q: Tensor, *others: Any) -> Pair:
    return _empty_pair(q, *others[-2:])

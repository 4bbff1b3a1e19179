"""Backends, plans and caches as custom operators, which is how `torch.compile` sees them.

It is imported only then. An object comes as a number in a tensor, so that another object of the
same kind is no reason to compile again.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from accel.attn.cache import KVCache
from accel.attn.handles import backend_of, plan_of
from accel.attn.inputs import AttentionInputs, check_gradients
from accel.attn.spec import AttentionSpec
from accel.utils.checks import check_tensor

Pair = tuple[Tensor, Tensor]  # the second is empty without `return_lse`


def as_pair(result: Any) -> Pair:
    return result if isinstance(result, tuple) else (result, result.new_empty(0).float())


def _empty_pair(q: Tensor, value_size: int, return_lse: bool) -> Pair:
    lse = q.new_empty(q.shape[:-1] if return_lse else 0, dtype=torch.float32)
    return q.new_empty(*q.shape[:-1], value_size), lse


def dense_operator(name: str, arguments: str, eager: Callable[..., Pair]) -> Any:
    """An operator with gradients. `arguments` start with q, k and v, and name `return_lse`."""
    lse_at = [each.split()[1] for each in arguments.split(",")].index("return_lse")

    @torch.library.custom_op(name, mutates_args=(), schema=f"({arguments}) -> (Tensor, Tensor)")
    def forward(*inputs: Any) -> Pair:
        with torch.no_grad():
            return eager(*inputs)

    @forward.register_fake
    def _(*inputs: Any) -> Pair:
        q, _, v, *_ = inputs
        return _empty_pair(q, v.shape[-1], inputs[lse_at])

    schema = f"(Tensor d_out, Tensor d_lse, int[] wanted, {arguments}) -> Tensor[]"

    @torch.library.custom_op(f"{name}_backward", mutates_args=(), schema=schema)
    def backward(d_out: Tensor, d_lse: Tensor, wanted: list[int], *inputs: Any) -> Any:
        return _gradients(eager, (d_out, d_lse), wanted, inputs)

    @backward.register_fake
    def _(d_out: Tensor, d_lse: Tensor, wanted: list[int], *inputs: Any) -> list[Tensor]:
        return [inputs[i].new_empty(inputs[i].shape) for i in wanted]

    def save(ctx: Any, inputs: tuple[Any, ...], output: Pair) -> None:
        ctx.save_for_backward(*[x if torch.is_tensor(x) else None for x in inputs])
        ctx.others = [None if torch.is_tensor(x) else x for x in inputs]

    def differentiate(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Any, ...]:
        inputs = [x if y is None else y for x, y in zip(ctx.others, ctx.saved_tensors, strict=True)]
        wanted = [i for i, is_needed in enumerate(ctx.needs_input_grad) if is_needed]
        grads = iter(backward(d_out, d_lse, wanted, *inputs))
        return tuple(next(grads) if is_needed else None for is_needed in ctx.needs_input_grad)

    forward.register_autograd(differentiate, setup_context=save)
    return forward


def _gradients(
    eager: Callable[..., Pair], given: Pair, wanted: list[int], inputs: tuple[Any, ...]
) -> list[Tensor]:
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
        pairs = zip(eager(*leaves), given, strict=True)
        total: Any = sum((result * grad).sum() for result, grad in pairs)
        grads = torch.autograd.grad(total, [leaves[i] for i in wanted], materialize_grads=True)
    return [grad.clone(memory_format=torch.contiguous_format) for grad in grads]


def _run_backend(q: Any, k: Any, v: Any, mask: Any, sinks: Any, _: bool, handle: Tensor) -> Pair:
    return as_pair(backend_of(handle).run(q, k, v, mask, sinks=sinks))


dense_op = dense_operator(
    "accel::run_dense",
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? sinks, bool return_lse, Tensor handle",
    _run_backend,
)


@torch.library.custom_op("accel::run_plan", mutates_args=("keys", "values"))
def plan_op(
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
    cache = None if keys is None or values is None else KVCache(keys, values)
    return as_pair(plan_of(handle).run(q, k, v, cache, sinks=sinks))


@plan_op.register_fake
def _(handle: Tensor, q: Tensor, *others: Any) -> Pair:
    return _empty_pair(q, *others[-2:])


@torch.library.custom_op("accel::plan_index", mutates_args=())
def plan_index(handle: Tensor, name: str, rows: int, device: torch.device) -> Tensor:
    return plan_of(handle)._index(name, rows).clone()


@plan_index.register_fake
def _(handle: Tensor, name: str, rows: int, device: torch.device) -> Tensor:
    return torch.empty(rows, dtype=torch.int64, device=device)


def run_dense(handle: Tensor, spec: AttentionSpec, x: AttentionInputs) -> Any:
    check_gradients(spec, x.out, x.q, x.k, x.v, x.mask, x.sinks)
    return _deliver(spec, dense_op(x.q, x.k, x.v, x.mask, x.sinks, spec.return_lse, handle), x.out)


def run_plan(handle: Tensor, spec: AttentionSpec, x: AttentionInputs) -> Any:
    check_gradients(spec, x.out, x.q, x.k, x.v, x.sinks)
    stores = (None, None) if x.cache is None else (x.cache._key, x.cache._value)
    result = plan_op(handle, x.q, x.k, x.v, *stores, x.sinks, spec.value_head_size, spec.return_lse)
    return _deliver(spec, result, x.out)


def _deliver(spec: AttentionSpec, pair: Pair, out: Tensor | None) -> Any:
    result, lse = pair
    if out is not None:
        check_tensor("out", out, result.shape, "..., heads, value size", spec.dtype, result.device)
        result = out.copy_(result)
    return (result, lse) if spec.return_lse else result

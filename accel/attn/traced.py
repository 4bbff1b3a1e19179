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
from accel.attn.inputs import OPTIONAL_INPUTS, AttentionInputs, check_gradients
from accel.attn.spec import AttentionSpec
from accel.utils.checks import check_tensor

Pair = tuple[Tensor, Tensor]  # the second is empty without `return_lse`
TENSORS = ", ".join(["Tensor q, Tensor? k, Tensor? v", *(f"Tensor? {x}" for x in OPTIONAL_INPUTS)])


def tensors_of(x: AttentionInputs) -> list[Any]:
    """An operator's first arguments, which `TENSORS` declares."""
    return [x.q, x.k, x.v, *x.optional()]


def inputs_from(q: Any, k: Any, v: Any, *others: Any) -> tuple[AttentionInputs, tuple[Any, ...]]:
    """Of an operator's arguments: the inputs that they start with, and the rest."""
    optional = dict(zip(OPTIONAL_INPUTS, others, strict=False))
    return AttentionInputs(q, k, v, **optional), others[len(optional) :]


def as_pair(result: Any) -> Pair:
    return result if isinstance(result, tuple) else (result, result.new_empty(0).float())


def _empty_pair(q: Tensor, value_size: int, return_lse: bool) -> Pair:
    lse = q.new_empty(q.shape[:-1] if return_lse else 0, dtype=torch.float32)
    return q.new_empty(*q.shape[:-1], value_size), lse


def dense_operator(name: str, arguments: str, eager: Callable[..., Pair]) -> Any:
    """An operator with gradients. It takes `TENSORS`, then `arguments`.

    Those name `return_lse`, and `value_head_size` for a call without `v`.
    """
    arguments = f"{TENSORS}, {arguments}"
    names = [each.split()[1] for each in arguments.split(",")]

    @torch.library.custom_op(name, mutates_args=(), schema=f"({arguments}) -> (Tensor, Tensor)")
    def forward(*inputs: Any) -> Pair:
        with torch.no_grad():
            return eager(*inputs)

    @forward.register_fake
    def _(*inputs: Any) -> Pair:
        given = dict(zip(names, inputs, strict=True))
        q, v = given["q"], given["v"]
        size = (given["value_head_size"] or q.shape[-1]) if v is None else v.shape[-1]
        return _empty_pair(q, size, given["return_lse"])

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


def _run_backend(*arguments: Any) -> Pair:
    x, (handle, _, _) = inputs_from(*arguments)
    return as_pair(backend_of(handle).run(x.q, x.k, x.v, **_keywords(x)))


def _keywords(x: AttentionInputs) -> dict[str, Tensor]:
    pairs = zip(OPTIONAL_INPUTS, x.optional(), strict=True)
    return {name: tensor for name, tensor in pairs if tensor is not None}


_RESULT = "int value_head_size, bool return_lse"
_CACHE = "Tensor(a!)? keys, Tensor(b!)? values, Tensor? key_scale, Tensor? value_scale"
dense_op = dense_operator("accel::run_dense", f"Tensor handle, {_RESULT}", _run_backend)


@torch.library.custom_op(
    "accel::run_plan",
    mutates_args=("keys", "values"),
    schema=f"({TENSORS}, {_CACHE}, Tensor handle, {_RESULT}) -> (Tensor, Tensor)",
)
def plan_op(*arguments: Any) -> Pair:
    x, (*parts, handle, _, _) = inputs_from(*arguments)
    cache = None if parts[0] is None else KVCache(*parts)
    return as_pair(plan_of(handle).run(x.q, x.k, x.v, cache, **_keywords(x)))


@plan_op.register_fake
def _(q: Tensor, *others: Any) -> Pair:
    return _empty_pair(q, *others[-2:])


@torch.library.custom_op("accel::plan_index", mutates_args=())
def plan_index(handle: Tensor, name: str, rows: int, device: torch.device) -> Tensor:
    return plan_of(handle)._index(name, rows).clone()


@plan_index.register_fake
def _(handle: Tensor, name: str, rows: int, device: torch.device) -> Tensor:
    return torch.empty(rows, dtype=torch.int64, device=device)


def run_dense(handle: Tensor, spec: AttentionSpec, x: AttentionInputs) -> Any:
    tensors = tensors_of(x)
    check_gradients(spec, x.out, *tensors)
    return _deliver(spec, dense_op(*tensors, handle, spec.value_head_size, spec.return_lse), x.out)


def run_plan(handle: Tensor, spec: AttentionSpec, x: AttentionInputs) -> Any:
    tensors, cache = tensors_of(x), x.cache
    check_gradients(spec, x.out, *tensors)
    parts: tuple[Any, ...] = (None,) * 4
    if cache is not None:
        scales = (s if s is None else s.detach() for s in (cache._key_scale, cache._value_scale))
        parts = cache._key, cache._value, *scales
    result = plan_op(*tensors, *parts, handle, spec.value_head_size, spec.return_lse)
    return _deliver(spec, result, x.out)


def _deliver(spec: AttentionSpec, pair: Pair, out: Tensor | None) -> Any:
    result, lse = pair
    if out is not None:
        check_tensor("out", out, result.shape, "..., heads, value size", spec.dtype, result.device)
        result = out.copy_(result)
    return (result, lse) if spec.return_lse else result

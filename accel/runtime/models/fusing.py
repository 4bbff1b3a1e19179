"""Swapping a model's layers for accel's operators, where they are provably the same function.

The proof is that a layer runs the very instructions of Llama's, which most models copy.
"""

import inspect
import types
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from transformers.activations import SiLUActivation
from transformers.models.llama import modeling_llama as llama

from accel import ops

SILU_KINDS = nn.SiLU, SiLUActivation


def plain_linear(x: Any, weight: Any, bias: Any, residual: Any = None) -> Any:
    product = F.linear(x, weight, bias)
    return product if residual is None else residual + product


def operators_for(priority: Mapping[str, Sequence[str]], linear: Any = plain_linear) -> Any:
    """accel's operators, each with its providers, and a function like `plain_linear`."""
    return types.SimpleNamespace(
        linear=linear,
        **{name: partial(getattr(ops, name), providers=priority.get(name)) for name in ops.__all__},
    )


def fuse(model: nn.Module, operators: Any) -> None:
    modules: list[Any] = list(model.modules())  # parents first, so each sees untouched children
    for module in modules:
        if _is_norm(module):
            module.forward = partial(_norm, operators, module)
        elif _is_linear(module):
            module.forward = partial(operators.linear, weight=module.weight, bias=module.bias)
        elif _is_like(module, llama.LlamaDecoderLayer):
            if _is_norm(module.post_attention_layernorm):
                adds = _swap_mlp(operators, module.mlp)
                module.forward = partial(_decoder_layer, operators, module, adds)
        elif not _swap_mlp(operators, module):
            _share_one_product(operators, module)
            _swap_rotary(operators, module)


def _instructions(function: Any) -> object:
    if isinstance(function, nn.Module):  # transformers' wrapper, which lets a hub kernel step in
        held = inspect.getclosurevars(type(function).forward).nonlocals.values()
        function = next((value for value in held if inspect.isfunction(value)), None)
    if not inspect.isfunction(function := function and inspect.unwrap(function)):
        return object()
    code = function.__code__
    constants = [value for value in code.co_consts if value != function.__doc__]
    return code.co_code, code.co_names, code.co_varnames, constants, function.__defaults__


def _is_like(module: Any, kind: Any) -> bool:
    is_untouched = not (
        module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    )
    return is_untouched and _instructions(type(module).forward) == _instructions(kind.forward)


def _is_norm(module: Any) -> bool:
    return _is_like(module, llama.LlamaRMSNorm) and module.weight.ndim == 1


def _is_linear(module: Any) -> bool:
    return type(module) is nn.Linear and _is_like(module, nn.Linear)


def _norm(operators: Any, norm: Any, x: torch.Tensor) -> Any:
    if x.dtype is not norm.weight.dtype:
        return type(norm).forward(norm, x)
    return operators.rms_norm(x, norm.weight, norm.variance_epsilon)


def _swap_mlp(operators: Any, mlp: Any) -> bool:
    """Whether it did. The new `forward` can also add a residual."""
    if not _is_like(mlp, llama.LlamaMLP):
        return False
    if not any(type(mlp.act_fn) is kind and _is_like(mlp.act_fn, kind) for kind in SILU_KINDS):
        return False
    down = mlp.down_proj
    if not _is_linear(down) or (both := _joined(operators, mlp, "gate_proj", "up_proj")) is None:
        return False

    def forward(x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        return operators.linear(operators.silu_and_mul(both(x)), down.weight, down.bias, residual)

    mlp.forward = forward
    return True


def _decoder_layer(
    operators: Any,
    layer: Any,
    mlp_adds: bool,
    hidden_states: torch.Tensor,
    attention_mask: Any = None,
    **rest: Any,
) -> Any:
    normed, norm = layer.input_layernorm(hidden_states), layer.post_attention_layernorm
    attended, _ = layer.self_attn(hidden_states=normed, attention_mask=attention_mask, **rest)
    terms = attended, hidden_states, norm.weight, norm.variance_epsilon
    normed, residual = operators.fused_add_rms_norm(*terms)
    return layer.mlp(normed, residual) if mlp_adds else residual + layer.mlp(normed)


def _joined(operators: Any, module: nn.Module, *names: str) -> Callable[..., Any] | None:
    """One product for several linear layers of one input. Their weights become its slices."""
    parts: list[Any] = [getattr(module, name, None) for name in names]
    if not all(map(_is_linear, parts)):
        return None
    if len({(part.in_features, part.weight.dtype, part.bias is None) for part in parts}) > 1:
        return None
    weight = torch.cat([part.weight for part in parts])
    bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
    for part, own in zip(parts, weight.split([part.out_features for part in parts]), strict=True):
        part.weight = nn.Parameter(own, requires_grad=False)
    return partial(operators.linear, weight=weight, bias=bias)


def _share_one_product(operators: Any, module: Any) -> None:
    """The query's projection makes all three. The others take theirs if their input is the same."""
    names = "q_proj", "k_proj", "v_proj"
    if (together := _joined(operators, module, *names)) is None:
        return
    parts = [getattr(module, name) for name in names]
    made: dict[nn.Module, tuple[torch.Tensor, torch.Tensor]] = {}

    def query(x: torch.Tensor) -> Any:
        q, k, v = together(x).split([part.out_features for part in parts], -1)
        made.update({parts[1]: (x, k), parts[2]: (x, v)})
        return q

    def other(part: nn.Linear, x: torch.Tensor) -> torch.Tensor:
        source, ready = made.pop(part, (None, x))
        return ready if source is x else F.linear(x, part.weight, part.bias)

    parts[0].forward = query
    for part in parts[1:]:
        part.forward = partial(other, part)


def _swap_rotary(operators: Any, module: Any) -> None:
    """Gives the module its own `forward` again, with another function under the rotary's name."""
    forward: Any = inspect.unwrap(type(module).forward)
    scope, names = getattr(forward, "__globals__", {}), ("apply_rotary_pos_emb", "rotate_half")
    if not _is_like(module, type(module)) or names[0] not in forward.__code__.co_names:
        return
    if any(_instructions(scope.get(name)) != _instructions(getattr(llama, name)) for name in names):
        return

    def rotate(q: Any, k: Any, cos: Any, sin: Any, unsqueeze_dim: int = 1) -> Any:
        is_usual = unsqueeze_dim == 1 and q.ndim == 4 and q.dtype is k.dtype is cos.dtype
        if not (is_usual and cos.shape == (len(q), *q.shape[2:]) == (1, *k.shape[2:])):
            return scope[names[0]](q, k, cos, sin, unsqueeze_dim)
        rows = q[0].transpose(0, 1), k[0].transpose(0, 1)
        return [x.transpose(0, 1)[None] for x in operators.rotary_embedding(*rows, cos[0], sin[0])]

    own = types.FunctionType(
        forward.__code__,
        scope | {names[0]: rotate},
        None,
        forward.__defaults__,
        forward.__closure__,
    )
    own.__kwdefaults__ = forward.__kwdefaults__
    module.forward = types.MethodType(own, module)

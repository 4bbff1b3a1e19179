"""Replacing a model's layers with accel's operators, where they compute the same function."""

import inspect
import logging
import types
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from accel import ops
from accel.runtime.models import matching

ROTARY = "apply_rotary_pos_emb"
FULLY_FUSED = ("llama", "mistral", "qwen2", "qwen3")  # model types that use every operator
logger = logging.getLogger("accel")


def plain_linear(x: Any, weight: Any, bias: Any, residual: Any = None) -> Any:
    product = F.linear(x, weight, bias)
    return product if residual is None else residual + product


def operators_for(priority: Mapping[str, Sequence[str]], linear: Any = plain_linear) -> Any:
    """accel's operators, each with its providers, and a function like `plain_linear`."""
    return types.SimpleNamespace(
        linear=linear,
        **{name: partial(getattr(ops, name), providers=priority.get(name)) for name in ops.__all__},
    )


def fuse(model: Any, operators: Any) -> None:
    counts = Counter(dict.fromkeys(ops.__all__, 0))
    for module in list(model.modules()):  # parents first, so each sees untouched children
        if matching.is_linear(module):
            module.forward = partial(operators.linear, weight=module.weight, bias=module.bias)
        elif matching.is_rms_norm(module):
            module.forward = partial(_norm, operators, module)
            counts["rms_norm"] += 1
        elif matching.is_pre_norm_layer(module):
            if matching.is_rms_norm(module.post_attention_layernorm):
                mlp_adds = _fuse_mlp(operators, module.mlp)
                _fuse_residuals(operators, module, mlp_adds)
                counts.update(fused_add_rms_norm=1, silu_and_mul=mlp_adds)
        elif _fuse_mlp(operators, module):
            counts["silu_and_mul"] += 1
        else:
            _fuse_qkv(operators, module)
            counts["rotary_embedding"] += _fuse_rotary(operators, module)
    name = type(model).__name__
    logger.info("accel's operators replace these layers of %s: %s", name, dict(counts))
    unused = [operator for operator, count in counts.items() if not count]
    if unused and model.config.model_type in FULLY_FUSED:
        logger.warning(
            "accel runs %s without %s, which is slower: its layers have hooks, or differ from "
            "the usual ones",
            name,
            ", ".join(unused),
        )


def _norm(operators: Any, norm: Any, x: torch.Tensor) -> Any:
    if x.dtype is not norm.weight.dtype:
        return type(norm).forward(norm, x)
    return operators.rms_norm(x, norm.weight, norm.variance_epsilon)


def _fuse_mlp(operators: Any, mlp: Any) -> bool:
    """Returns whether it was fused. The new `forward` can also add a residual."""
    if not matching.is_swiglu(mlp):
        return False
    down = mlp.down_proj
    if (
        not matching.is_linear(down)
        or (both := _merged(operators, mlp, "gate_proj", "up_proj")) is None
    ):
        return False

    def forward(x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        return operators.linear(operators.silu_and_mul(both(x)), down.weight, down.bias, residual)

    mlp.forward = forward
    return True


def _fuse_residuals(operators: Any, layer: Any, mlp_adds: bool) -> None:
    """Joins the first residual addition to the norm after it, and the second to the MLP."""
    parameters = inspect.signature(layer.forward).parameters
    names, norm = list(parameters), layer.post_attention_layernorm
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}

    def forward(*arguments: Any, **keywords: Any) -> Any:
        rest = defaults | dict(zip(names, arguments, strict=False)) | keywords
        x = rest.pop(names[0])
        attended, _ = layer.self_attn(hidden_states=layer.input_layernorm(x), **rest)
        terms = attended, x, norm.weight, norm.variance_epsilon
        normed, residual = operators.fused_add_rms_norm(*terms)
        return layer.mlp(normed, residual) if mlp_adds else residual + layer.mlp(normed)

    layer.forward = forward


def _merged(operators: Any, module: nn.Module, *names: str) -> Callable[..., Any] | None:
    """One GEMM for linear layers that share an input. Their weights become slices of its own."""
    parts: list[Any] = [getattr(module, name, None) for name in names]
    if not all(map(matching.is_linear, parts)):
        return None
    if len({(part.in_features, part.weight.dtype, part.bias is None) for part in parts}) > 1:
        return None
    weight = torch.cat([part.weight for part in parts])
    bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
    for part, own in zip(parts, weight.split([part.out_features for part in parts]), strict=True):
        part.weight = nn.Parameter(own, requires_grad=False)
    return partial(operators.linear, weight=weight, bias=bias)


def _fuse_qkv(operators: Any, module: Any) -> None:
    """`q_proj` computes all three; `k_proj` and `v_proj` reuse that if given the same input."""
    names = "q_proj", "k_proj", "v_proj"
    if (together := _merged(operators, module, *names)) is None:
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


def _fuse_rotary(operators: Any, module: Any) -> bool:
    """The rotary is a global function, so the module gets a copy of `forward` with new globals."""
    forward: Any = inspect.unwrap(type(module).forward)
    if not (inspect.isfunction(forward) and ROTARY in forward.__code__.co_names):
        return False
    plain: Any = forward.__globals__.get(ROTARY)
    if not (matching.is_untouched(module) and matching.is_rotary(plain)):
        return False

    def rotate(*arguments: Any, **keywords: Any) -> Any:
        if len(arguments) != 4 or keywords:
            return plain(*arguments, **keywords)
        q, k, cos, sin = arguments
        is_usual = q.ndim == 4 and q.dtype is k.dtype is cos.dtype
        if not (is_usual and cos.shape == (len(q), *q.shape[2:]) == (1, *k.shape[2:])):
            return plain(*arguments)
        rows = q[0].transpose(0, 1), k[0].transpose(0, 1)
        return [x.transpose(0, 1)[None] for x in operators.rotary_embedding(*rows, cos[0], sin[0])]

    scope = forward.__globals__ | {ROTARY: rotate}
    own = types.FunctionType(
        forward.__code__, scope, None, forward.__defaults__, forward.__closure__
    )
    own.__kwdefaults__ = forward.__kwdefaults__
    module.forward = types.MethodType(own, module)
    return True

"""Whether a module computes the same function as one of accel's operators.

Each check runs the module's own code on the CPU, with small random weights in place of its own.
The inputs span many magnitudes, so that a clamp or another epsilon shows.
"""

import copy
import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from accel.ops import native

MAGNITUDES = (1e-4, 1e-2, 1.0, 1e2, 1e5)
TOLERANCE = 1e-5  # relative, for each row in float32
MLP_CHILDREN = ("gate_proj", "up_proj", "down_proj", "act_fn")
LAYER_CHILDREN = ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp")


def is_untouched(module: nn.Module) -> bool:
    """Whether calling it runs its class's `forward` and nothing else."""
    return not (module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module))


def is_linear(module: Any) -> bool:
    return type(module) is nn.Linear and is_untouched(module)


def _false_on_error(check: Callable[[Any], bool]) -> Callable[[Any], bool]:
    @wraps(check)
    def guarded(subject: Any) -> bool:
        try:
            return check(subject)
        except Exception:  # code that computes something else may fail in any way
            return False

    return guarded


@_false_on_error
def is_rms_norm(module: Any) -> bool:
    if not _consists_of(module, "weight") or len(_parameters(module)) != 1:
        return False
    (size,), epsilon = module.weight.shape, module.variance_epsilon
    x, weight = _inputs(size), _random(size)
    if _with(module, weight=weight.bfloat16())(x.bfloat16()).dtype is not torch.bfloat16:
        return False
    return _is_close(_with(module, weight=weight)(x), native.rms_norm(x, weight, epsilon))


@_false_on_error
def is_swiglu(mlp: Any) -> bool:
    if not _consists_of(mlp, *MLP_CHILDREN) or len(_parameters(mlp)) != 1:
        return False
    if not _consists_of(mlp.act_fn):
        return False
    x, (gate, up, down) = _inputs(16), _linears(3)
    actual = _with(mlp, gate_proj=gate, up_proj=up, down_proj=down)(x)
    return _is_close(actual, down(F.silu(gate(x)) * up(x)))


@_false_on_error
def is_pre_norm_layer(layer: Any) -> bool:
    """Also checks that it passes all its other arguments on to attention, by their names."""
    if not _consists_of(layer, *LAYER_CHILDREN):
        return False
    x, (first_norm, attend, second_norm, mlp) = _inputs(16), _linears(4)
    given = {name: object() for name in (*_parameters(layer)[1:], "another_keyword")}
    received: dict[str, Any] = {}

    def attention(*, hidden_states: torch.Tensor, **rest: Any) -> Any:
        received.update(rest)
        return attend(hidden_states), None

    children = zip(LAYER_CHILDREN, (first_norm, attention, second_norm, mlp), strict=True)
    actual = _with(layer, **dict(children))(x, **given)
    residual = x + attend(first_norm(x))
    return received == given and _is_close(actual, residual + mlp(second_norm(residual)))


@_false_on_error
def is_rotary(function: Any) -> bool:
    """For `[1, heads, tokens, size]`, rotated by halves."""
    q, k = (_inputs(heads * 16)[0].unflatten(1, (heads, 16)) for heads in (4, 2))
    cos, sin = _random(2, len(q), 8).repeat(1, 1, 2)
    actual = function(q.transpose(0, 1)[None], k.transpose(0, 1)[None], cos[None], sin[None])
    expected = (x.transpose(0, 1)[None] for x in native.rotary_embedding(q, k, cos, sin))
    return all(_is_close(*pair) for pair in zip(actual, expected, strict=True))


def _consists_of(module: nn.Module, *names: str) -> bool:
    own = {*module._modules, *module._parameters, *module._buffers}
    return own == {*names} and is_untouched(module)


def _parameters(module: nn.Module) -> list[str]:
    listed = inspect.signature(module.forward).parameters.values()
    return [each.name for each in listed if each.kind is not each.VAR_KEYWORD]


def _with(module: nn.Module, **attributes: Any) -> Callable[..., Any]:
    """The `forward` of a copy that has these in place of its own weights or children."""
    other = copy.copy(module)
    vars(other).update(attributes)
    return other.forward


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator(), dtype=torch.float32, device="cpu")


def _inputs(size: int) -> torch.Tensor:
    """`[1, tokens, size]`, with a token for each magnitude."""
    rows = _random(len(MAGNITUDES), size)
    return (rows * rows.new_tensor(MAGNITUDES)[:, None])[None]


def _linears(count: int) -> list[Callable[[torch.Tensor], torch.Tensor]]:
    return [partial(F.linear, weight=weight) for weight in _random(count, 16, 16)]


def _is_close(actual: torch.Tensor, expected: torch.Tensor) -> bool:
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    return bool(((actual - expected).norm(dim=-1) <= TOLERANCE * expected.norm(dim=-1)).all())

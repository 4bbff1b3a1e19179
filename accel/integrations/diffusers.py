"""accel for a diffusers pipeline or model. Its own attention processors stay as they are."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer

from accel.attn.spec import MATMUL_DTYPES, checked_dtype
from accel.drop_in import override_sdpa
from accel.errors import InvalidInputError, UnsupportedError
from accel.integrations.layers import TORCHS_ATTENTION, computes_attention, names_in, warn_of

__all__ = ["disable", "enable"]

_ATTENTION_CALLS = TORCHS_ATTENTION | {"dispatch_attention_fn"}


def enable(target: Any, *, matmul_dtype: torch.dtype | None = None) -> None:
    """Route the attention of each of diffusers' layers in `target` to accel.

    `matmul_dtype=torch.float8_e4m3fn` permits 8-bit products there.
    """
    if matmul_dtype is not None:
        checked_dtype("matmul_dtype", matmul_dtype, MATMUL_DTYPES)
    modules = _modules(target)
    layers = [module for module in modules if _is_routable(module)]
    if all(_is_linear(layer) for layer in layers):
        raise UnsupportedError(
            f"{type(target).__name__} has none of diffusers' softmax attention layers"
        )
    for layer in layers:
        if not isinstance(layer, _Routed):
            layer.__class__ = _routed(layer.__class__)
        layer._accel_matmul_dtype = matmul_dtype
    warn_of(target, (x for x in modules if computes_attention(x) and not isinstance(x, _Routed)))


def disable(target: Any) -> None:
    """Undo `enable`."""
    layers = [layer for layer in _modules(target) if isinstance(layer, _Routed)]
    for layer in layers:
        if type(layer) is not _routed(layer._unrouted):  # as `fully_shard` does
            raise UnsupportedError(
                f"{type(layer).__name__} got a new class after enable(), which this would undo"
            )
    for layer in layers:
        layer.__class__ = layer._unrouted
        vars(layer).pop("_accel_matmul_dtype", None)


class _Routed(torch.nn.Module):
    """Mixed into a layer's class, to override torch's attention while the layer runs.

    diffusers and accelerate put their hooks in `forward`, and restore what they found there, so a
    wrapper of `forward` would be lost or would outlive `disable`.
    """

    _unrouted: Any
    _accel_matmul_dtype: torch.dtype | None = None

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        # Inside a checkpoint, Dynamo takes entering a mode for a side effect, though it is undone.
        return _disable_side_effect_safety_checks_for_current_subtracer(
            _Routed._call_overridden, self, args, kwargs
        )

    def _call_overridden(self, args: Any, kwargs: Any) -> Any:
        mode = _Override()  # under Dynamo, `with ... as` would give None
        mode._matmul_dtype = self._accel_matmul_dtype
        with mode:
            result = super()._call_impl(*args, **kwargs)
        if not mode.has_attended and _must_attend(self, mode.has_projected):
            raise UnsupportedError(
                f"{type(self.processor).__name__} does not call torch's attention, so accel "
                "cannot serve it; use a processor that does, and the 'native' attention backend"
            )
        return result

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _new_routed, (self._unrouted,), self.__getstate__()


class _Override(override_sdpa):
    """Notes whether the layer did any work, which tells a cache hit from another kernel."""

    has_attended = has_projected = False

    def _count(self) -> None:
        self.has_attended = True

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear:
            self.has_projected = True
        return super().__torch_function__(func, types, args, kwargs)


@cache
def _routed(kind: type) -> Any:
    # The name stays, since diffusers finds the blocks to compile, wrap or keep whole by name.
    return type(kind.__name__, (_Routed, kind), {"_unrouted": kind, "__module__": kind.__module__})


def _new_routed(kind: Any) -> Any:
    return object.__new__(_routed(kind))


def _must_attend(layer: Any, has_projected: bool) -> bool:
    if not hasattr(layer, "processor") or _is_linear(layer):
        return False
    hooks = layer._diffusers_hook.hooks.values() if hasattr(layer, "_diffusers_hook") else ()
    if any(getattr(hook, "skip_attention_scores", False) for hook in hooks):
        return False
    return has_projected or not hooks


def _is_routable(module: Any) -> bool:
    return hasattr(module, "processor") or not _ATTENTION_CALLS.isdisjoint(
        names_in(module.__class__)
    )


def _is_linear(layer: Any) -> bool:
    """Linear attention has no softmax, so there is nothing for accel to do."""
    return "Linear" in type(layer).__name__ + type(getattr(layer, "processor", None)).__name__


def _modules(target: Any) -> list[Any]:
    if isinstance(target, torch.nn.Module):
        return list(target.modules())
    if not isinstance(parts := getattr(target, "components", None), dict):
        raise InvalidInputError(f"expected a pipeline or a model, got {type(target).__name__}")
    return [
        module
        for part in parts.values()
        # A transformers model has a switch of its own.
        if isinstance(part, torch.nn.Module) and not hasattr(part, "set_attn_implementation")
        for module in part.modules()
    ]

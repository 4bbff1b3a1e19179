"""accel for a diffusers pipeline or model. Its own attention processors stay as they are."""

from typing import Any

import torch

from accel.drop_in import override_sdpa
from accel.errors import InvalidInputError, UnsupportedError

__all__ = ["disable", "enable"]


def enable(target: Any) -> None:
    """Route the attention of each of diffusers' layers in `target` to accel."""
    layers = _attention_layers(target)
    if not layers:
        raise UnsupportedError(f"{type(target).__name__} has none of diffusers' attention layers")
    for layer in layers:
        if not isinstance(layer.forward, _Routed):
            layer.forward = _Routed(layer)


def disable(target: Any) -> None:
    """Undo `enable`."""
    for layer in _attention_layers(target):
        if isinstance(routed := layer.forward, _Routed):
            del layer.forward
            if routed.replaced is not None:
                layer.forward = routed.replaced


class _Routed:
    """A layer's `forward`, with torch's attention overridden while it runs."""

    def __init__(self, layer: Any) -> None:
        self._layer, self.replaced = layer, vars(layer).get("forward")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer = self._layer
        with override_sdpa() as mode:
            forward = self.replaced or type(layer).forward.__get__(layer)
            result = forward(*args, **kwargs)
        if not mode.calls:
            raise UnsupportedError(
                f"{type(layer.processor).__name__} does not call torch's attention, so accel "
                "cannot serve it; use the default processor and the 'native' attention backend"
            )
        return result


def _attention_layers(target: Any) -> list[Any]:
    parts = [target] if isinstance(target, torch.nn.Module) else getattr(target, "components", None)
    if not isinstance(parts, list | dict):
        raise InvalidInputError(f"expected a pipeline or a model, got {type(target).__name__}")
    models = parts.values() if isinstance(parts, dict) else parts
    modules = (
        each for model in models if isinstance(model, torch.nn.Module) for each in model.modules()
    )
    return [
        module for module in modules if hasattr(module, "processor") and hasattr(module, "heads")
    ]

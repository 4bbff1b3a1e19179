"""transformers accepts a registered name for any model, so the checks that it skips are here."""

import inspect
import logging
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache, wraps
from typing import Any

from transformers import PreTrainedModel

from accel.errors import UnsupportedError

NAME = "accel"
logger = logging.getLogger("accel")
_eager_only: set[str] = set()  # the Python modules of such models and of their configs


def is_eager_only(part: object) -> bool:
    """Whether a layer or config is of a model that does not support torch's own attention.

    Such a model's `is_causal` flags may be wrong and it may do arithmetic on its masks, so it
    gets the masks that the eager path gets.
    """
    return type(part).__module__ in _eager_only


@cache
def install() -> None:
    at_load = PreTrainedModel.get_correct_attn_implementation
    at_switch = PreTrainedModel.set_attn_implementation

    @wraps(at_load)
    def checked_load(model: Any, requested_attention: Any, *args: Any, **kwargs: Any) -> Any:
        if requested_attention == NAME:
            _admit(model)
        return at_load(model, requested_attention, *args, **kwargs)

    @wraps(at_switch)
    def checked_switch(model: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> Any:
        asked = set(_configs_asked(model.config, attn_implementation))
        for part in model.modules():
            if isinstance(part, PreTrainedModel) and id(part.config) in asked:
                _admit(part)
        result = at_switch(model, attn_implementation, *args, **kwargs)
        _switch_copies(model)
        return result

    PreTrainedModel.get_correct_attn_implementation = checked_load
    PreTrainedModel.set_attn_implementation = checked_switch


def _switch_copies(model: Any) -> None:
    """transformers 5.17 passes over the parts that hold a copy of the config, as T5's stacks do."""
    wanted = model.config._attn_implementation
    named = [getattr(model.config, key, None) for key in model.config.sub_configs]
    for part in model.modules():
        is_copy = isinstance(part, PreTrainedModel) and type(part.config) is type(model.config)
        is_ours = is_copy and NAME in (wanted, part.config._attn_implementation)
        if is_ours and not any(part.config is config for config in named):
            part.config._attn_implementation_internal = wanted


def _configs_asked(config: Any, request: Any) -> Iterator[int]:
    """A request is a name for all parts, or a dict by sub-config, with "" for the top."""
    by_part = request if isinstance(request, dict) else None
    if (request if by_part is None else by_part.get("")) == NAME:
        yield id(config)
    for key in config.sub_configs:
        if (part := getattr(config, key, None)) is not None:
            yield from _configs_asked(part, request if by_part is None else by_part.get(key))


def _admit(model: Any) -> None:
    kind = type(model)
    homes = [base.__module__ for base in kind.__mro__ if issubclass(base, PreTrainedModel)][:-1]
    verdicts = {_calls_the_interface(home) for home in homes}
    if False in verdicts and True not in verdicts:
        raise UnsupportedError(
            f"{kind.__name__} computes attention itself and would never call accel; "
            'load it with attn_implementation="eager"'
        )
    if not model._supports_sdpa:
        _eager_only.update(homes, [type(model.config).__module__])
    if hasattr(kind, "_extract_token_timestamps") and not hasattr(kind.generate, "keeps_accel"):
        kind.generate = _keeping_accel(kind.generate)


@cache
def _calls_the_interface(module: str) -> bool | None:
    """`None` if the module defines no attention layer, or its source cannot be read."""
    try:
        source = inspect.getsource(sys.modules[module])
    except (KeyError, OSError, TypeError):
        return None
    if "ALL_ATTENTION_FUNCTIONS" in source:
        return True
    return False if re.search(r"^class \w*Attention\w*\(.*Module\)", source, re.MULTILINE) else None


def _keeping_accel(generate: Callable[..., Any]) -> Callable[..., Any]:
    """Whisper's token timestamps need attention weights, so it turns to eager, and stays there."""

    @wraps(generate)
    def restoring(model: Any, *args: Any, **kwargs: Any) -> Any:
        had_accel = model.config._attn_implementation == NAME
        try:
            return generate(model, *args, **kwargs)
        finally:
            if had_accel and model.config._attn_implementation != NAME:
                logger.warning(
                    "Token timestamps need attention weights: this call ran without accel."
                )
                model.config._attn_implementation = NAME

    vars(restoring)["keeps_accel"] = True
    return restoring

"""transformers accepts a registered name for any model, so the checks that it skips are here."""

import inspect
import logging
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache, wraps
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel

from accel.errors import UnsupportedError
from accel.integrations.layers import computes_attention, names_in, warn_of

NAME = "accel"
WEIGHTS = "attention weights (`output_attentions`)"
_EAGER_MASKS = "_accel_eager_masks"  # an attribute of one model's config, which is never saved
logger = logging.getLogger("accel")


def lack_of(layer: object, features: list[str]) -> UnsupportedError:
    return UnsupportedError(
        f"{type(layer).__name__} asks for {' and '.join(features)}, which accel does not have; "
        'attn_implementation="eager" does'
    )


def needs_eager_masks(config: object) -> bool:
    """Whether this is the config of a model that is not written for outside attention.

    Such a model's `is_causal` flags may be wrong and it may do arithmetic on its masks, so it
    gets the masks that the eager path gets.
    """
    return getattr(config, _EAGER_MASKS, False)


@cache
def install() -> None:
    at_load = PreTrainedModel.get_correct_attn_implementation
    after_load = PreTrainedModel.post_init
    at_switch = PreTrainedModel.set_attn_implementation
    to_dict = PreTrainedConfig.to_dict

    @wraps(at_load)
    def checked_load(model: Any, requested_attention: Any, *args: Any, **kwargs: Any) -> Any:
        if requested_attention == NAME:
            _admit(model)
        return at_load(model, requested_attention, *args, **kwargs)

    @wraps(after_load)
    def reported_load(model: Any) -> None:
        after_load(model)
        if model.config._attn_implementation == NAME:
            _review(model, list(_own_modules(model)))

    @wraps(at_switch)
    def checked_switch(model: Any, attn_implementation: Any, *args: Any, **kwargs: Any) -> Any:
        asked = dict(_asked_of_configs(model.config, attn_implementation))
        wanted = dict(_asked_of_modules(model, asked, None))
        for part, name in wanted.items():
            if name == NAME and isinstance(part, PreTrainedModel):
                _admit(part)
        configs = {part: part.config for part in wanted if _has_config(part)}
        had_accel = {part for part, each in configs.items() if each._attn_implementation == NAME}
        result = at_switch(model, attn_implementation, *args, **kwargs)
        # transformers passes over copies of a config, and over models whose source it cannot read.
        for part, config in configs.items():
            if wanted[part] == NAME or (part in had_accel and config._attn_implementation == NAME):
                config._attn_implementation_internal = wanted[part]
        _review(model, [part for part, name in wanted.items() if name == NAME])
        return result

    @wraps(to_dict)
    def without_mark(config: Any) -> Any:
        fields = to_dict(config)
        fields.pop(_EAGER_MASKS, None)
        return fields

    PreTrainedModel.get_correct_attn_implementation = checked_load
    PreTrainedModel.post_init = reported_load
    PreTrainedModel.set_attn_implementation = checked_switch
    PreTrainedConfig.to_dict = without_mark


def _has_config(module: Any) -> bool:
    return isinstance(getattr(module, "config", None), PreTrainedConfig)


def _review(model: Any, modules: list[Any]) -> None:
    served = {each for each in modules if "ALL_ATTENTION_FUNCTIONS" in names_in(each.__class__)}
    warn_of(model, (each for each in modules if each not in served and computes_attention(each)))
    for layer in served:
        keeps_keyword = "output_attentions" in inspect.signature(layer.forward).parameters
        if keeps_keyword and _refuse_weights not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(_refuse_weights, with_kwargs=True)


def _refuse_weights(layer: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Some layers, such as Falcon's, take this keyword and do not pass it on."""
    if kwargs.get("output_attentions") and layer.config._attn_implementation == NAME:
        raise lack_of(layer, [WEIGHTS])


def _own_modules(module: Any) -> Iterator[Any]:
    """Without the models inside, which have spoken for themselves."""
    yield module
    for child in module.children():
        if not isinstance(child, PreTrainedModel):
            yield from _own_modules(child)


def _asked_of_configs(config: Any, request: Any) -> Iterator[tuple[int, str | None]]:
    """A request is a name for all parts, or a dict by sub-config, with "" for the top."""
    by_part = request if isinstance(request, dict) else None
    name = request if by_part is None else by_part.get("")
    yield id(config), name or config._attn_implementation
    for key in config.sub_configs:
        if (part := getattr(config, key, None)) is not None:
            yield from _asked_of_configs(part, request if by_part is None else by_part.get(key))


def _asked_of_modules(
    module: Any, asked: dict[int, str | None], parents: str | None
) -> Iterator[tuple[Any, str | None]]:
    """A module whose config the request cannot name follows its parent."""
    name = asked.get(id(getattr(module, "config", None)), parents)
    yield module, name
    for child in module.children():
        yield from _asked_of_modules(child, asked, name)


def _admit(model: Any) -> None:
    kind = type(model)
    bases = [base for base in kind.__mro__ if issubclass(base, PreTrainedModel)][:-1]
    verdicts = {_calls_the_interface(base.__module__) for base in bases}
    if False in verdicts and True not in verdicts:
        raise UnsupportedError(
            f"{kind.__name__} computes attention itself and would never call accel; "
            'load it with attn_implementation="eager"'
        )
    for base in bases:
        _extend_layer_tables(base.__module__)
    if not model._supports_sdpa or any(_singles_out_sdpa(base) for base in bases):
        _give_eager_masks(model)
    if hasattr(kind, "_extract_token_timestamps") and not hasattr(kind.generate, "keeps_accel"):
        kind.generate = _keeping_accel(kind.generate)


def _singles_out_sdpa(kind: type) -> bool:
    """Gemma 4 allows for an absent causal mask only under the name "sdpa"."""
    methods = (inspect.unwrap(each) for each in vars(kind).values() if inspect.isfunction(each))
    return any("sdpa" in each.__code__.co_consts for each in methods)


def _give_eager_masks(model: Any) -> None:
    configs = [model.config, *(part.config for part in model.modules() if _has_config(part))]
    for config in configs:  # the list grows by each one's sub-configs
        vars(config)[_EAGER_MASKS] = True
        configs += filter(None, (getattr(config, key, None) for key in config.sub_configs))


def _extend_layer_tables(module: str) -> None:
    """Older models look up a layer's class by the name. They get their eager class."""
    for name, table in getattr(sys.modules.get(module), "__dict__", {}).items():
        if name.endswith("ATTENTION_CLASSES") and "eager" in table:
            table.setdefault(NAME, table["eager"])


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

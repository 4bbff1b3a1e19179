"""The layers of a model that mix tokens, found without loading its weights."""

import os
import re
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

import accel
from accel.errors import one_line

MAX_LAYERS = 4096
LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "depth")
HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head")
ATTENTION = re.compile("Attention|Attn")
# These mix tokens by a recurrence, a convolution or sampling, or only choose keys.
NO_SOFTMAX = re.compile(
    r"(Lightning|Deformable|Rwkv\w*)Attention$|ShortConv$|RecurrentBlock$|LSTMLayer$|Indexer$"
)


@dataclass(frozen=True)
class Site:
    """One layer. Without the model's code, its config is all that is known of it.

    Attributes:
        own: the module's attributes, parameters and children.
        config: of its tower, with this layer's own values.
    """

    path: str
    name: str
    own: Mapping[str, Any]
    config: Mapping[str, Any]
    index: int
    is_attention: bool

    def fact(self, *names: str) -> Any:
        """The module's word comes before the config's."""
        found = (facts.get(name) for facts in (self.own, self.config) for name in names)
        return next((value for value in found if value is not None), None)

    @property
    def layer_type(self) -> str | None:
        listed: Any = self.config.get("layer_types")
        is_listed = isinstance(listed, list | tuple) and self.index < len(listed)
        return self.own.get("layer_type") or (str(listed[self.index]) if is_listed else None)


@dataclass(frozen=True)
class Skeleton:
    """`unbuilt` says why its sites come from the config alone, if they do."""

    config: Mapping[str, Any]
    sites: list[Site]
    unbuilt: str | None = None


def read_skeleton(name: str) -> Skeleton:
    """Only `config.json` is read, and no code of the model's repository runs."""
    fields = _read_config(name := os.path.expanduser(name))
    try:
        with warnings.catch_warnings(action="ignore"):
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
            fields = config.to_dict()
            with torch.device("meta"):
                model = _model_class(config)(config)
    except Exception as error:  # a model's code fails in many ways, or is not in transformers
        is_known = str(fields.get("model_type")) in transformers.CONFIG_MAPPING
        why = one_line(error) if is_known else "transformers has no code for this model"
        return Skeleton(fields, list(_listed_sites(fields)), why)
    return Skeleton(fields, list(_sites("", model, config, 0)))


def _read_config(name: str) -> dict[str, Any]:
    if name.startswith((".", "/")) and not os.path.exists(name):  # no hub id starts so
        raise accel.InvalidInputError(f"cannot load {name}: there is no such folder")
    if os.path.isdir(name) and not Path(name, "config.json").is_file():
        raise accel.InvalidInputError(f"cannot load {name}: it has no config.json")
    try:
        fields = {**transformers.PreTrainedConfig.get_config_dict(name)[0]}
    except Exception as error:  # hubs and damaged files fail in many ways
        cause = one_line(error.__context__ if os.path.exists(name) and error.__context__ else error)
        raise accel.InvalidInputError(f"cannot load the config of {name}: {cause}") from error
    for _, tower in _towers("", fields):
        if (count := _layer_count(tower)) > MAX_LAYERS:
            raise accel.InvalidInputError(f"{name} has {count} layers, over {MAX_LAYERS}")
    return fields


def _model_class(config: Any) -> Any:
    for name in config.architectures or ():
        if type(config) is getattr(kind := getattr(transformers, name, None), "config_class", None):
            return kind
    found = transformers.MODEL_MAPPING[type(config)]
    return found[0] if isinstance(found, tuple) else found


def _sites(path: str, module: torch.nn.Module, config: Any, index: int) -> Iterator[Site]:
    """The innermost modules named so are the attention; those around them only wrap it."""
    if isinstance(own := getattr(module, "config", None), transformers.PreTrainedConfig):
        config = own
    name, inner = type(module).__name__, list[Site]()
    if not (is_other := _is_no_softmax(module)):
        for key, child in module.named_children():
            place = int(key) if key.isdigit() else index
            inner += _sites(f"{path}.{key}".lstrip("."), child, config, place)
    yield from inner
    is_innermost = ATTENTION.search(name) and not any(site.is_attention for site in inner)
    if is_other or (is_innermost and _projects(module)):
        facts = {**vars(module), **module._parameters, **module._modules}
        index = facts["layer_idx"] if isinstance(facts.get("layer_idx"), int) else index
        yield Site(path, name, facts, _layer_config(config, index), index, not is_other)


def _is_no_softmax(module: torch.nn.Module) -> bool:
    name = type(module).__name__
    is_linear = name.endswith("Attention") and vars(module).get("layer_type") == "linear_attention"
    # Mamba and the delta rules all call their decay `A_log`.
    return is_linear or "A_log" in module._parameters or bool(NO_SOFTMAX.search(name))


def _projects(module: torch.nn.Module) -> bool:
    """A norm or a gate may be named after attention too."""
    return sum(weight.ndim > 1 for weight in module.parameters()) > 1


def _layer_config(config: Any, index: int) -> dict[str, Any]:
    if getattr(config, "is_heterogeneous", False) and index < len(config.per_layer_config):
        config = config.per_layer_config[index]
    fields = {**vars(config), "model_type": config.model_type}
    return fields | {usual: fields.get(own) for usual, own in config.attribute_map.items()}


def _towers(path: str, fields: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any]]]:
    yield path, fields
    for key, value in fields.items():
        if key.endswith("_config") and isinstance(value, dict):
            yield from _towers(f"{path}.{key}".lstrip("."), value)


def _layer_count(tower: Mapping[str, Any]) -> int:
    return next((tower[key] for key in LAYER_COUNTS if isinstance(tower.get(key), int)), 0)


def _listed_sites(fields: Mapping[str, Any]) -> Iterator[Site]:
    for name, tower in _towers("", fields):
        if any(key in tower for key in HEAD_COUNTS):
            for index in range(_layer_count(tower)):
                yield Site(name or "config", "", {}, tower, index, is_attention=True)

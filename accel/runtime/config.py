"""Stage configs. docs/runtime.md gives the format."""

import re
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import yaml

import accel
from accel.attn.spec import KV_DTYPES, parse_dtype
from accel.errors import did_you_mean
from accel.ops import __all__ as OPERATORS
from accel.platform.detection import platform_names
from accel.runtime.generation_worker import POOLINGS
from accel.runtime.worker import MAX_NUM_SEQS, MAX_TOKEN_BUDGET
from accel.utils import files, validate

FORMAT_VERSION = 1
MAX_FILE_BYTES = 1 << 20
StageConfig = dict[str, Any]
Check = Callable[[str, Any], Any]


def _text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise accel.InvalidInputError(f"{name} must be text, got {value!r}")
    return value


def _one_of(*choices: str) -> Check:
    def check(name: str, value: Any) -> str:
        if (choice := str(value).strip().lower()) not in choices:
            raise accel.InvalidInputError(
                f"{name} must be {' or '.join(choices)}, got {value!r}"
                + did_you_mean(choice, choices)
            )
        return choice

    return check


def _share(name: str, value: Any) -> float:
    if not 0 < validate.real(name, value) <= 1:
        raise accel.InvalidInputError(f"{name} must be above 0 and up to 1, got {value!r}")
    return float(value)


def _temperature(name: str, value: Any) -> float:
    if validate.real(name, value) < 0:
        raise accel.InvalidInputError(f"{name} must be 0 or more, got {value!r}")
    return float(value)


def _from_zero(name: str, value: Any) -> int:
    return validate.integer(name, value, least=0)


COMMON: dict[str, Check] = {
    "name": _text,
    "model": _text,
    "worker": _one_of("ar", "generation"),
    "device": _from_zero,
    "dtype": lambda _, value: parse_dtype(value),
    "token_budget": partial(validate.integer, most=MAX_TOKEN_BUDGET),
    "max_model_len": validate.integer,
    "warm_up": validate.flag,
}
BY_WORKER: dict[str, dict[str, Check]] = {
    "ar": {
        "input": _one_of("text", "audio"),
        "memory_share": _share,
        "kv_dtype": lambda name, value: (
            None if value is None else parse_dtype(value, name, KV_DTYPES)
        ),
        "max_sequences": partial(validate.integer, most=MAX_NUM_SEQS),
        "max_tokens": validate.integer,
        "temperature": _temperature,
        "top_k": validate.integer,
        "top_p": _share,
        "seed": _from_zero,
        "language": _text,
    },
    "generation": {"pooling": _one_of(*POOLINGS), "normalize": validate.flag},
}
FIXED_KEYS = ("name", "worker", "input")  # the same on every platform


def read_config(path: Path, platform: str) -> list[StageConfig]:
    """The stages, with that platform's overrides. Others' keys and values are checked too."""
    text = files.read_text(path, MAX_FILE_BYTES, errors="strict")
    text = re.sub(r"(?m)^[ \t]+(?=\r?$)", "", text)  # YAML refuses a tab even on a blank line
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise accel.InvalidInputError(f"{path}, line {line}: not YAML: {error.problem}") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise accel.InvalidInputError(f"{path} is not YAML: {error}") from None
    if root is None:
        raise accel.InvalidInputError(f"{path} is empty")
    return _Reader(path, platform).stages(root)


class _Reader:
    """Walks YAML's nodes and not its values, since nodes know their lines."""

    def __init__(self, path: Path, platform: str) -> None:
        self._path, self._platform = path, platform

    def stages(self, root: yaml.Node) -> list[StageConfig]:
        top = self._mapping(root, None, required=("version",))
        if (version := self._value("version", top["version"], validate.integer)) != FORMAT_VERSION:
            raise self._error(top["version"], f"version is {version}; this accel reads version 1")
        listed = self._mapping(root, ("version", "stages"), required=("stages",))["stages"]
        if not isinstance(listed, yaml.SequenceNode) or not listed.value:
            raise self._error(listed, "stages must be a list of one or more stages")
        stages = [self._stage(node) for node in listed.value]
        for node, stage, before in zip(listed.value[1:], stages[1:], stages, strict=False):
            if stage.get("input") == "audio" or before["worker"] == "generation":
                raise self._error(node, "this stage cannot take what the stage before it gives")
        return stages

    def _stage(self, node: yaml.Node) -> StageConfig:
        worker = self._mapping(node, None, required=("model", "worker"))["worker"]
        checks = COMMON | BY_WORKER[self._value("worker", worker, COMMON["worker"])]
        given = self._mapping(node, (*checks, "op_priority", "platforms"))
        overrides = given.pop("platforms", None)
        stage = self._settings(given, checks)
        for name, override in (
            self._mapping(overrides, platform_names()) if overrides else {}
        ).items():
            keys = [key for key in (*checks, "op_priority") if key not in FIXED_KEYS]
            settings = self._settings(self._mapping(override, keys), checks)
            stage |= settings if name == self._platform else {}
        if "language" in stage and stage.get("input") != "audio":
            raise self._error(given.get("language", node), "language needs `input: audio`")
        return stage

    def _settings(self, nodes: dict[str, yaml.Node], checks: dict[str, Check]) -> StageConfig:
        settings = {k: self._value(k, node, checks[k]) for k, node in nodes.items() if k in checks}
        if "op_priority" in nodes:
            settings["op_priority"] = priority = {}
            for operator, order in self._mapping(nodes["op_priority"], OPERATORS).items():
                if not isinstance(order, yaml.SequenceNode) or not order.value:
                    raise self._error(order, f"{operator} must list its providers")
                priority[operator] = [self._value(operator, item, _text) for item in order.value]
        return settings

    def _mapping(
        self, node: yaml.Node, keys: Collection[str] | None, required: Collection[str] = ()
    ) -> dict[str, yaml.Node]:
        if not isinstance(node, yaml.MappingNode):
            raise self._error(node, "expected `key: value` lines here")
        found: dict[str, yaml.Node] = {}
        for key_node, value in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise self._error(key_node, "a key must be one word")
            key = key_node.value.strip().lower()
            if key == "<<":
                raise self._error(key_node, "merge keys (<<) are not read; write the keys out")
            if key in found:
                raise self._error(key_node, f"{key} is given twice")
            if keys is not None and key not in keys:
                hint = did_you_mean(key, keys) or f"; here there are {', '.join(keys)}"
                raise self._error(key_node, f"unknown key {key!r}{hint}")
            found[key] = value
        if missing := [key for key in required if key not in found]:
            raise self._error(node, f"{missing[0]} is missing")
        return found

    def _value(self, name: str, node: yaml.Node, check: Check) -> Any:
        if not isinstance(node, yaml.ScalarNode):
            raise self._error(node, f"{name} must be a single value")
        try:
            if check is _text:  # as it is written: `no` is Norwegian, not false
                return check(name, node.value)
            if not node.style and re.match(r"[+-]?\.?[0-9]", text := node.value):
                # In base 10. To YAML, 010 is 8, 1:30 is 90, and 5e-1 is text.
                return check(name, float(text) if re.search("[.eE]", text) else int(text))
            return check(name, yaml.SafeLoader("").construct_object(node))
        except accel.InvalidInputError as error:
            raise self._error(node, str(error)) from None
        except (yaml.YAMLError, ValueError, LookupError, AttributeError):  # as under a wrong tag
            raise self._error(node, f"{name} cannot be {node.value!r}") from None

    def _error(self, node: yaml.Node, message: str) -> accel.InvalidInputError:
        return accel.InvalidInputError(f"{self._path}, line {node.start_mark.line + 1}: {message}")

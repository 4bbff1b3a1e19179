"""Stages in a row, from a stage config."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import accel
from accel.attn.spec import parse_dtype
from accel.runtime.config import StageConfig, read_config
from accel.runtime.stages import Result, make_stage, takes_audio
from accel.runtime.worker import checked_platform
from accel.utils import validate

PROGRESS_FORMAT = "{l_bar}{bar}| {n:.0f}/{total} [{elapsed}<{remaining}]"


class Pipeline:
    """Loads the models of a built-in config, by name, or of a file.

    Args:
        max_tokens: for the last stage.
        dtype: for every stage.
        model: for the one stage that takes the same kind of input as this model.
    """

    def __init__(
        self,
        config: str | Path,
        *,
        max_tokens: int | None = None,
        dtype: torch.dtype | str | None = None,
        model: str | Path | None = None,
        platform: accel.OmniPlatform | None = None,
    ) -> None:
        platform = checked_platform(platform)
        path = _find(config, Path(platform.get_default_stage_config_path()))
        stages = read_config(path, platform.name)
        for stage in stages:
            if os.path.isdir(folder := path.parent / os.path.expanduser(stage["model"])):
                stage["model"] = str(folder)
            if dtype is not None:
                stage["dtype"] = parse_dtype(dtype)
        if max_tokens is not None:
            if stages[-1]["worker"] != "ar":
                raise accel.InvalidInputError(f"{config} generates no tokens; leave out max_tokens")
            stages[-1]["max_tokens"] = validate.integer("max_tokens", max_tokens)
        if model is not None:
            _stage_for(str(model), stages)["model"] = str(model)
        self._stages = []
        for number, stage in enumerate(stages, 1):
            try:
                self._stages.append(make_stage(stage, platform))
            except accel.AccelError as error:  # some values show as wrong only beside the model
                raise type(error)(f"{config}, stage {number}: {error}") from error

    def run(self, inputs: Iterable[Any], *, progress: bool = False) -> list[Result]:
        """One result per input. An input that is refused gets an error, and the rest go on."""
        if isinstance(inputs, str | bytes) or not isinstance(inputs, Iterable):
            raise accel.InvalidInputError("inputs must be a list, even of one")
        results = [Result(given) for given in inputs]
        for stage in self._stages:
            alive = [result for result in results if result.error is None]
            look = {"desc": stage.name, "bar_format": PROGRESS_FORMAT, "leave": False}
            with tqdm(total=len(alive), disable=not progress, **look) as bar:  # type: ignore[call-overload]
                stage.run(alive, lambda share: bar.update(min(share, bar.total - bar.n)))
        return results


def _find(config: str | Path, folder: Path) -> Path:
    built_in = {path.stem: path for path in sorted(folder.glob("*.yaml"))}
    if isinstance(config, str) and (name := config.strip().lower().replace("_", "-")) in built_in:
        return built_in[name]
    if not isinstance(config, str | Path) or not os.path.exists(config):
        raise accel.InvalidInputError(
            f"{config!r} is neither a file nor a pipeline; there are {', '.join(built_in)}"
        )
    return Path(config)


def _stage_for(model: str, stages: list[StageConfig]) -> StageConfig:
    is_speech = takes_audio(model)
    fitting = [stage for stage in stages if (stage.get("input") == "audio") == is_speech]
    if len(fitting) != 1:
        raise accel.InvalidInputError(
            f"{model} takes {'audio' if is_speech else 'text'}, as {len(fitting)} of the stages "
            "do; to replace a model there must be exactly one"
        )
    return fitting[0]

"""Stages in a row, from a stage config."""

import logging
import os
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import accel
from accel.attn.spec import parse_dtype
from accel.runtime.config import BY_WORKER, StageConfig, read_config
from accel.runtime.stages import Result, TextStage, make_stage, takes_audio
from accel.runtime.streaming import OnText
from accel.runtime.worker import checked_platform
from accel.utils.report import printable

QUIET_SECONDS = 0.5
PROGRESS_FORMAT = "{l_bar}{bar}| {n:.0f}/{total} [{elapsed}<{remaining}]"


class Pipeline:
    """Loads the models of a built-in config, by name, or of a file.

    Args:
        max_tokens, temperature: for the last stage.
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
        temperature: float | None = None,
    ) -> None:
        platform = checked_platform(platform)
        path = _find(config, Path(platform.get_default_stage_config_path()))
        stages = read_config(path, platform.name)
        for stage in stages:
            if os.path.isdir(folder := path.parent / os.path.expanduser(stage["model"])):
                stage["model"] = str(folder)
            if dtype is not None:
                stage["dtype"] = parse_dtype(dtype)
        for key, value in (("max_tokens", max_tokens), ("temperature", temperature)):
            if value is not None:
                if stages[-1]["worker"] != "ar":
                    raise accel.InvalidInputError(f"{config} generates no tokens; leave out {key}")
                stages[-1][key] = BY_WORKER["ar"][key](key, value)
        if model is not None:
            _stage_for(str(model), stages)["model"] = str(model)
        self._stages = []
        for number, stage in enumerate(stages, 1):
            try:
                with _announced(stage["model"]):
                    self._stages.append(make_stage(stage, platform))
            except accel.AccelError as error:  # some values show as wrong only beside the model
                raise type(error)(f"{config}, stage {number}: {error}") from error

    def run(
        self,
        inputs: Iterable[Any],
        *,
        progress: bool = False,
        on_text: OnText | None = None,
    ) -> list[Result]:
        """One result per input. An input that is refused gets an error, and the rest go on.

        `on_text` gets an input's index and each next piece of its final text, input by input.
        """
        if isinstance(inputs, str | bytes) or not isinstance(inputs, Iterable):
            raise accel.InvalidInputError("inputs must be a list, even of one")
        results = [Result(given) for given in inputs]
        for stage in self._stages:
            indices = [index for index, result in enumerate(results) if result.error is None]
            alive = [results[index] for index in indices]
            if on_text and stage is self._stages[-1] and isinstance(stage, TextStage):
                stage.run(alive, lambda _: None, partial(_renumbered, on_text, indices))
                continue
            look = {"desc": stage.name, "bar_format": PROGRESS_FORMAT, "leave": False}
            with tqdm(total=len(alive), disable=not progress, **look) as bar:  # type: ignore[call-overload]
                stage.run(alive, lambda share: bar.update(min(share, bar.total - bar.n)))
        return results


def _renumbered(on_text: OnText, indices: list[int], index: int, piece: str) -> None:
    on_text(indices[index], piece)


@contextmanager
def _announced(model: str) -> Iterator[None]:
    """A download or a large model takes long."""
    message = "accel is loading %s.", printable(model)
    timer = threading.Timer(QUIET_SECONDS, logging.getLogger("accel").warning, message)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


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

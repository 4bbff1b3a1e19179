"""A worker with its tokenizer: each stage turns users' inputs into users' outputs."""

import math
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import accel
from accel.errors import one_line
from accel.runtime import audio
from accel.runtime.config import StageConfig
from accel.runtime.models.loading import load_tokenizer, pretrained
from accel.runtime.request import Request
from accel.runtime.streaming import OnText, TextStream

REQUEST_KEYS = ("max_tokens", "temperature", "top_k", "top_p", "seed", "language")
STAGE_KEYS = ("name", "worker", "input", "warm_up")
EMBEDDED_AT_ONCE = 1024
CUT_WORD_TOKENS = 256  # more than a word can gain by being cut in two
PLACEHOLDER = "AccelMessagePlaceholder"


@dataclass
class Result:
    """What became of one input.

    Attributes:
        output: text, or an embedding as a list; `None` if there is an `error`.
        is_cut: whether some stage stopped at its limit of tokens, and not at its own end.
        tokens: how many all stages generated for it.
    """

    output: Any
    error: str | None = None
    is_cut: bool = False
    tokens: int = field(default=0, compare=False)

    def fail(self, error: Exception) -> None:
        self.output, self.error = None, str(error)


class Stage:
    def __init__(self, config: StageConfig, platform: accel.OmniPlatform) -> None:
        self.name = str(config.get("name", config["model"]))
        self._options = {key: config[key] for key in REQUEST_KEYS if key in config}
        is_ar = config["worker"] == "ar"
        path = platform.get_omni_ar_worker_cls if is_ar else platform.get_omni_generation_worker_cls
        settings = {k: v for k, v in config.items() if k not in (*REQUEST_KEYS, *STAGE_KEYS)}
        self._tokenizer = load_tokenizer(config["model"])
        self._worker = pkgutil.resolve_name(path())(platform=platform, **settings)
        if config.get("warm_up"):
            self._worker.warm_up()

    def run(self, results: list[Result], advance: Callable[[float], Any]) -> None:
        """Replaces each result's output with the next, and calls `advance` as they finish."""
        raise NotImplementedError

    def _checked_text(self, text: Any, limit: int) -> str:
        if not isinstance(text, str):
            raise accel.InvalidInputError(f"{self.name} takes text, got {type(text).__name__}")
        too_long = accel.InvalidInputError(f"{len(text)} characters can never fit {limit} tokens")
        if len(text) > 256 * limit:  # far more than any tokenizer could fit
            raise too_long
        try:
            text.encode()
        except UnicodeEncodeError:
            raise accel.InvalidInputError("the text is not valid UTF-8") from None
        # Tokenizing all of a huge text takes seconds, so growing prefixes are tried first.
        end = 8 * (most := limit + CUT_WORD_TOKENS)
        while end < len(text):
            if len(self._tokenizer(text[:end], verbose=False).input_ids) > most:
                raise too_long
            end *= 2
        return text


class TextStage(Stage):
    """Each input is one user message, or for a model with no chat template, text to continue."""

    def _arguments(self, given: Any) -> list[dict[str, Any]]:
        text, tokenizer = self._checked_text(given, self._worker.max_model_len), self._tokenizer
        if not tokenizer.chat_template:
            return [{"prompt": tokenizer(text, verbose=False).input_ids}]
        return [{"prompt": self._chat_ids(text)}]

    def _chat_text(self, message: str) -> str:
        chat = [{"role": "user", "content": message}]
        options = {"add_generation_prompt": True, "tokenize": False}
        try:
            return str(self._tokenizer.apply_chat_template(chat, **options))
        except Exception as error:  # a template is arbitrary code
            raise accel.InvalidInputError(f"the chat template failed: {one_line(error)}") from error

    def _chat_ids(self, message: str) -> list[int]:
        """A control token that the message spells out stays text, or it could end the turn."""

        def ids(text: str, is_plain: bool = False) -> list[int]:
            options = {"add_special_tokens": False, "split_special_tokens": is_plain}
            return list(self._tokenizer(text, verbose=False, **options).input_ids)

        prompt = self._chat_text(message)
        if ids(message) == ids(message, is_plain=True):
            return ids(prompt)
        # The message may also occur in the template's own text, so it cannot be searched for.
        before, found, after = self._chat_text(PLACEHOLDER).partition(PLACEHOLDER)
        if not (found and prompt.startswith(before) and prompt.endswith(after)):
            raise accel.InvalidInputError("the message cannot be told from the chat's own tokens")
        rendered = prompt.removeprefix(before).removesuffix(after)
        return ids(before) + ids(rendered, is_plain=True) + ids(after)

    def _joined(self, texts: list[str]) -> str:
        return texts[0]

    def run(
        self, results: list[Result], advance: Callable[[float], Any], on_text: OnText | None = None
    ) -> None:
        parts: list[list[Request]] = [[] for _ in results]
        stream = TextStream(self._tokenizer, self._joined, on_text)
        unfinished: dict[Request, list[Request]] = {}  # each with all the requests of its input

        def work_until(left: int) -> None:
            while len(unfinished) > left:
                for request, _ in self._worker.step():
                    if request.finish_reason and request in unfinished:
                        advance(1 / len(unfinished.pop(request)))
                stream.flush()

        try:
            for index, (result, requests) in enumerate(zip(results, parts, strict=True)):
                work_until(2 * self._worker.max_sequences)  # a waiting clip holds a megabyte
                try:
                    for arguments in self._arguments(result.output):
                        requests.append(self._worker.submit(**arguments, **self._options))
                        unfinished[requests[-1]] = requests
                    stream.add(index, requests)
                except accel.InvalidInputError as error:
                    result.fail(error)
                if not requests:
                    advance(1)
            work_until(0)
            stream.flush()
        finally:  # an interrupted call leaves nothing for the next
            for request in unfinished:
                self._worker.cancel(request)
        for result, requests in zip(results, parts, strict=True):
            if result.error is None:
                result.output = self._joined([stream.text_of(request) for request in requests])
                result.tokens += sum(len(request.tokens) for request in requests)
                result.is_cut |= any(request.finish_reason == "length" for request in requests)


class SpeechStage(TextStage):
    """Each input is an audio file, of any length."""

    def __init__(self, config: StageConfig, platform: accel.OmniPlatform) -> None:
        self._extractor = pretrained("AutoFeatureExtractor", config["model"])
        super().__init__(config, platform)

    def _arguments(self, given: Any) -> list[dict[str, Any]]:
        if not isinstance(given, str | Path):
            raise accel.InvalidInputError(f"{self.name} takes a path, got {type(given).__name__}")
        extract, rate = self._extractor, self._extractor.sampling_rate
        clips = audio.cut_into_clips(audio.read_audio(given, rate), rate, extract.n_samples)
        clips = [clip for clip in clips if not audio.is_silent(clip)]  # Whisper would invent words
        features = (extract(clip, sampling_rate=rate, return_tensors="pt") for clip in clips)
        return [{"features": each.input_features[0]} for each in features]

    def _joined(self, texts: list[str]) -> str:
        return " ".join(filter(None, map(str.strip, texts)))


class EmbeddingStage(Stage):
    def run(self, results: list[Result], advance: Callable[[float], Any]) -> None:
        limit = self._worker.max_model_len
        for first in range(0, len(results), EMBEDDED_AT_ONCE):
            some, fit, sequences = results[first : first + EMBEDDED_AT_ONCE], [], []
            for result in some:
                try:
                    text = self._checked_text(result.output, limit)
                    ids = self._tokenizer(text, verbose=False).input_ids
                    sequences.append(self._worker._checked("the text", ids))
                    fit.append(result)
                except accel.InvalidInputError as error:
                    result.fail(error)
            for result, embedding in zip(fit, self._worker.embed(sequences).tolist(), strict=True):
                result.output = embedding
                if not math.isfinite(sum(embedding)):
                    result.fail(accel.AccelError("the embedding is not finite; try dtype fp32"))
            advance(len(some))


def make_stage(config: StageConfig, platform: accel.OmniPlatform) -> Stage:
    if config["worker"] == "generation":
        return EmbeddingStage(config, platform)
    is_speech, name = config.get("input") == "audio", config["model"]
    if is_speech != takes_audio(name):
        raise accel.InvalidInputError(
            f"{name} does not take {'audio' if is_speech else 'text'}, which its stage's input is"
        )
    return (SpeechStage if is_speech else TextStage)(config, platform)


def takes_audio(model: str) -> bool:
    return bool(pretrained("AutoConfig", model).model_type == "whisper")

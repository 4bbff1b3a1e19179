"""Whisper: a decoder whose requests each bring one clip, encoded once into a cache of its own."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

import accel
from accel.runtime.models.decoder import Chunks, Decoder
from accel.runtime.models.layers import Layers, Plans, on_device
from accel.runtime.request import Request

ANY_TOKEN, FIRST_TOKEN, LANGUAGE, TASK, NO_TIMESTAMPS = range(5)  # rows of `_biases`


class Whisper(Decoder):
    def __init__(self, model: Any, *others: Any) -> None:
        if not hasattr(model, "proj_out") or not hasattr(model.model, "encoder"):
            raise accel.UnsupportedError("Whisper must be a WhisperForConditionalGeneration")
        self.encoder_len = model.config.max_source_positions
        self._clip_shape = (model.config.num_mel_bins, 2 * self.encoder_len)
        self._settings = model.generation_config
        self._languages: dict[str, int] = getattr(self._settings, "lang_to_id", None) or {}
        self._task = getattr(self._settings, "task", None) or "transcribe"
        super().__init__(model, *others)

    def _probe_features(self) -> torch.Tensor:
        return torch.randn(self._clip_shape, generator=torch.Generator()).to(self._model.dtype)

    def _plain_logits(self, ids: torch.Tensor) -> Any:
        features = self._probe_features()[None].to(self.device)
        return self._model(input_features=features, decoder_input_ids=ids, use_cache=False).logits

    def _discover(self) -> Layers:
        layers = Layers(self._model, self._platform)
        layers.dense_modules = set(self._model.model.encoder.modules())
        with layers.discovering(
            "paged", lambda _, causal: "decoder" if causal else "encoder_decoder"
        ):
            self._plain_logits(on_device([[0, 0]], self.device))
        return layers

    def _fuse(self, operators: Any) -> None:
        """Whisper has no layer that accel's operators replace."""

    def start(
        self, prompt: list[int] | None, features: torch.Tensor | None, language: str | None
    ) -> tuple[list[int], int, torch.Tensor | None]:
        if not isinstance(features, torch.Tensor) or features.shape != self._clip_shape:
            given = list(features.shape) if isinstance(features, torch.Tensor) else type(features)
            raise accel.InvalidInputError(
                f"features must be a tensor shaped {list(self._clip_shape)}, got {given}"
            )
        features = features.detach().to(self._model.dtype, copy=True)
        if prompt is None:
            return *self._own_prompt(language), features
        if language is not None:
            raise accel.InvalidInputError("give prompt or language, not both")
        return *super().start(prompt, None, None)[:2], features

    def _own_prompt(self, language: str | None) -> tuple[list[int], int]:
        """A fine-tuned model's settings may fix its language and task, in one of two ways."""
        settings, ids = self._settings, [self._model.config.decoder_start_token_id]
        language = getattr(settings, "language", None) if language is None else language
        forced = [token for _, token in getattr(settings, "forced_decoder_ids", None) or ()]
        if language is not None:
            name = str(language).strip("<|> ").lower()
            token = f"<|{TO_LANGUAGE_CODE.get(name, name)}|>"
            if token not in (self._languages or ["<|en|>"]):
                raise accel.InvalidInputError(f"this model has no language {language!r}; try 'en'")
            if self._languages:
                ids += [self._languages[token], settings.task_to_id[self._task]]
        elif forced and None not in forced and not getattr(settings, "task", None):
            ids += forced
        elif self._languages:
            return ids, 3  # the model generates the language, task and no-timestamps tokens
        last = getattr(settings, "no_timestamps_token_id", None)
        return ids if last in (None, ids[-1]) else [*ids, last], 0

    def batches(self, chunks: Chunks, tables: Any) -> dict[bool, accel.Batch]:
        width = -(-self.encoder_len // self._block_size)
        slots = np.array([request._slot for request, _ in chunks], np.int32)
        cross = accel.Batch(
            query_lens=[count for _, count in chunks],
            kv_lens=[self.encoder_len] * len(chunks),
            new_kv_lens=[self.encoder_len * (r._features is not None) for r, _ in chunks],
            block_tables=slots[:, None] * width + np.arange(width, dtype=np.int32),
        )
        return super().batches(chunks, tables) | {True: cross}

    def _forward(
        self, ids: Any, positions: Any, rows: Any, requests: list[Request], plans: Plans
    ) -> torch.Tensor:
        model = self._model
        # Empty and not `None`, which would skip cross-attention without a word.
        states = ids.new_empty(0, model.config.d_model, dtype=model.dtype)
        if clips := [r._features.to(self.device) for r in requests if r._features is not None]:
            states = model.model.encoder(torch.stack(clips)).last_hidden_state.flatten(0, 1)
            rounded = next(plan.num_kv_tokens for spec, plan in plans.items() if spec.is_cross)
            states = F.pad(states, (0, 0, 0, rounded - len(states)))
        hidden = model.model.decoder(
            input_ids=ids,
            position_ids=positions,
            encoder_hidden_states=states[None],
            use_cache=False,
        ).last_hidden_state[0]
        logits: torch.Tensor = model.proj_out(hidden if rows is None else hidden[rows])
        for request in requests:
            request._features = None
        return logits

    def constrain(self, logits: torch.Tensor, requests: list[Request]) -> torch.Tensor:
        by_distance = {3: LANGUAGE, 2: TASK, 1: NO_TIMESTAMPS, 0: FIRST_TOKEN}
        kinds = [by_distance.get(r._first_output - len(r._ids), ANY_TOKEN) for r in requests]
        return logits + self._biases[on_device(kinds, self.device)]

    @cached_property
    def _biases(self) -> torch.Tensor:
        """For each kind of position, `-inf` at the tokens that may not come there."""
        settings, biases = self._settings, torch.zeros(5, self.vocabulary, dtype=self._model.dtype)

        def known(tokens: Any) -> list[int]:
            return [token for token in tokens or () if token < self.vocabulary]

        biases[:LANGUAGE, known(settings.suppress_tokens)] = -torch.inf
        biases[FIRST_TOKEN, known(settings.begin_suppress_tokens)] = -torch.inf
        if self._languages:
            biases[LANGUAGE:] = -torch.inf
            biases[LANGUAGE, list(self._languages.values())] = 0
            biases[TASK, settings.task_to_id[self._task]] = 0
            biases[NO_TIMESTAMPS, settings.no_timestamps_token_id] = 0
        return biases.to(self.device)

    def sample_requests(self, max_len: int) -> Iterator[dict[str, Any]]:
        for arguments in super().sample_requests(max_len):
            yield arguments | {"features": self._probe_features()}

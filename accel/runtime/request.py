"""One sequence to generate."""

import random
from collections.abc import Collection
from functools import cached_property
from typing import NamedTuple

import torch


class Sampling(NamedTuple):
    temperature: float
    top_k: int | None
    top_p: float
    draw: float = 0.0  # uniform from 0 to 1, for inverse transform sampling


class Request:
    """Made by `worker.submit`.

    Attributes:
        tokens: what has been generated so far, with the stop token if one came.
        finish_reason: `None` while it runs; then "stop", "length" or "cancelled".
    """

    def __init__(
        self,
        prompt: list[int],
        unseen_prompt: int,
        max_tokens: int,
        stop_tokens: Collection[int],
        sampling: Sampling | None,
        features: torch.Tensor | None,
        seed: int | None = None,
    ) -> None:
        self.tokens: list[int] = []
        self.finish_reason: str | None = None
        self._stop_tokens, self._sampling = stop_tokens, sampling
        self._seed = seed
        self._draws: list[float] = []  # one for each output token
        self._features = features  # until the encoder has run
        # The prompt, then the output. A last entry `~row` stands for a token still on the device.
        self._ids = prompt
        # Whisper generates the last `unseen_prompt` tokens of its prompt, such as the language.
        self._first_output = len(prompt) + unseen_prompt
        self._max_len = self._first_output + max_tokens
        self._cached = 0  # the number of ids that are computed or scheduled
        self._blocks: list[int] = []
        self._block_hashes: list[bytes] = []  # of each full block, chained to those before it
        self._slot = -1  # its row of the block tables, and its part of the cross-attention cache

    @cached_property
    def _generator(self) -> random.Random:
        return random.Random(self._seed)

    def _next_sampling(self) -> Sampling | None:
        """One draw per token, so a seed means the same in any batch, and after a failed step."""
        position = len(self._ids) - self._first_output
        if self._sampling is None or position < 0:
            return None
        if position == len(self._draws):
            self._draws.append(self._generator.random())
        return self._sampling._replace(draw=self._draws[position])

    def _roll_back(self) -> None:
        """Forgets the ids that a failed step left unread or did not add to `tokens`."""
        del self._ids[self._first_output + len(self.tokens) :]
        if self._ids[-1] < 0:
            del self._ids[-1]

    def __repr__(self) -> str:
        return f"<request with {len(self.tokens)} tokens, {self.finish_reason or 'running'}>"

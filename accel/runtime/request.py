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
    draw: float = 0.0  # from 0 to 1: where among the weights the token lies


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
        self._seed, self._drawn_at = seed, -1
        self._features = features  # until the encoder has run
        # The prompt and then the output. A last entry of `~row` is still on the device.
        self._ids = prompt
        self._first_output = len(prompt) + unseen_prompt  # the model writes that part itself
        self._most_ids = self._first_output + max_tokens
        self._cached = 0  # ids whose keys are in the cache, or on their way
        self._blocks: list[int] = []
        self._digests: list[bytes] = []  # of each whole block with all that precedes it
        self._seat = -1  # its row of the block tables, and its part of the cross-attention cache

    @cached_property
    def _draws(self) -> random.Random:
        return random.Random(self._seed)

    def _next_sampling(self) -> Sampling | None:
        """One draw per token, so a seed means the same in any batch, and after a failed step."""
        if self._sampling is None or len(self._ids) < self._first_output:
            return None
        if self._drawn_at != len(self._ids):
            self._drawn_at = len(self._ids)
            self._sampling = self._sampling._replace(draw=self._draws.random())
        return self._sampling

    def __repr__(self) -> str:
        return f"<request with {len(self.tokens)} tokens, {self.finish_reason or 'running'}>"

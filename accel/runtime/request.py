"""One sequence to generate."""

import random
from collections.abc import Collection
from typing import NamedTuple

import torch


class Sampling(NamedTuple):
    temperature: float
    top_k: int | None
    top_p: float
    draws: random.Random  # one per token, so that a seed means the same in any batch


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
    ) -> None:
        self.tokens: list[int] = []
        self.finish_reason: str | None = None
        self._stop_tokens, self._sampling = stop_tokens, sampling
        self._features = features  # until the encoder has run
        # The prompt and then the output. A last entry of `~row` is still on the device.
        self._ids = prompt
        self._first_output = len(prompt) + unseen_prompt  # the model writes that part itself
        self._most_ids = self._first_output + max_tokens
        self._cached = 0  # ids whose keys are in the cache, or on their way
        self._blocks: list[int] = []
        self._digests: list[bytes] = []  # of each whole block with all that precedes it
        self._seat = -1  # its row of the block tables, and its part of the cross-attention cache

    def __repr__(self) -> str:
        return f"<request with {len(self.tokens)} tokens, {self.finish_reason or 'running'}>"

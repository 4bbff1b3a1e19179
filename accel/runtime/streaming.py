"""Text as its tokens come."""

import re
from collections import deque
from collections.abc import Callable
from typing import Any

from accel.runtime.request import Request

OnText = Callable[[int, str], Any]  # takes an input's index, and the next piece of its text
# What a later token may still change: half a character, and spaces that are cleaned up.
HALF_CHARACTER, LAST_WORDS = re.compile("\ufffd+$"), re.compile(r"(\s+\S*){1,2}$|\ufffd+$")


class TextStream:
    """Inputs run side by side, but are told in order: a later one waits for its turn."""

    def __init__(
        self, tokenizer: Any, join: Callable[[list[str]], str], on_text: OnText | None
    ) -> None:
        self._tokenizer, self._join, self._on_text = tokenizer, join, on_text
        cleans_up = getattr(tokenizer, "clean_up_tokenization_spaces", False)
        self._unsettled = LAST_WORDS if cleans_up else HALF_CHARACTER
        self._waiting: deque[tuple[int, list[Request]]] = deque()
        self._finished: list[str] = []  # the texts of the current input's first requests
        self._told = 0

    def text_of(self, request: Request) -> str:
        return str(self._tokenizer.decode(request.tokens, skip_special_tokens=True))

    def add(self, index: int, requests: list[Request]) -> None:
        self._waiting.append((index, requests))

    def flush(self) -> None:
        while self._on_text and self._waiting:
            (index, requests), texts = self._waiting[0], self._finished
            while len(texts) < len(requests) and requests[len(texts)].finish_reason:
                texts.append(self.text_of(requests[len(texts)]))
            if len(texts) < len(requests):
                running = self._unsettled.sub("", self.text_of(requests[len(texts)]))
                if piece := self._join([*texts, running])[self._told :]:
                    self._told += len(piece)
                    self._on_text(index, piece)
                return
            self._on_text(index, self._join(texts)[self._told :])
            self._waiting.popleft()
            self._finished, self._told = [], 0

"""Continuous batching: which tokens of which requests make the next step. Oldest first."""

from collections import deque

import numpy as np

from accel.runtime.blocks import BlockPool, digest_of
from accel.runtime.request import Request

MAX_CLIPS_A_STEP = 16  # bounds the encoder's activations, as the budget does the decoder's


class Scheduler:
    """`tables[request._seat]` is a request's block table."""

    def __init__(
        self,
        *,
        num_blocks: int,
        block_size: int,
        seats: int,
        token_budget: int,
        max_len: int,
        reuses_prefixes: bool,
    ) -> None:
        self._block_size, self._budget, self._reuses = block_size, token_budget, reuses_prefixes
        self._num_blocks, self._pool = num_blocks, BlockPool(num_blocks)
        self._free_seats = list(reversed(range(seats)))
        self.tables = np.zeros((seats, self._blocks_for(max_len)), np.int32)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []

    def next_step(self) -> list[tuple[Request, int]]:
        """Each request with its count of new tokens, which from now on count as cached."""
        step: list[tuple[Request, int]] = []
        budget, waited = self._budget, len(self.waiting)
        for request in self.running:  # which `_make_room` may shorten from the end
            if budget and len(request._ids) < request._most_ids and self._make_room(request):
                step.append(self._advance(request, budget))
                budget -= step[-1][1]
        clips = 0
        is_crowded = len(self.waiting) > waited
        while budget and self.waiting and not is_crowded and clips < MAX_CLIPS_A_STEP:
            if not self._admit(request := self.waiting[0]):
                break
            self.running.append(self.waiting.popleft())
            step.append(self._advance(request, budget))
            budget -= step[-1][1]
            clips += request._features is not None
        return step

    def remove(self, request: Request) -> None:
        (self.running if request in self.running else self.waiting).remove(request)
        self._release_blocks(request)
        if request._seat >= 0:
            self._free_seats.append(request._seat)
        request._seat, request._features = -1, None

    def start_over(self) -> None:
        """After a failed step nothing in the cache can be trusted. No request is lost."""
        while self.running:
            self._set_aside()
        self._pool = BlockPool(self._num_blocks)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)

    def _make_room(self, request: Request) -> bool:
        """For its next token, at the cost of the youngest requests, which may include itself."""
        if len(request._blocks) * self._block_size >= len(request._ids):
            return True
        while not self._pool.free:
            if self._set_aside() is request:
                return False
        block = self.tables[request._seat, len(request._blocks)] = self._pool.take()
        request._blocks.append(block)
        return True

    def _set_aside(self) -> Request:
        """It will be recomputed. It keeps its seat, so its encoder never runs again."""
        request = self.running.pop()
        self._release_blocks(request)
        self.waiting.appendleft(request)
        return request

    def _release_blocks(self, request: Request) -> None:
        self._pool.release(request._blocks)
        request._blocks, request._cached = [], 0

    def _admit(self, request: Request) -> bool:
        if (request._seat < 0 and not self._free_seats) or request._ids[-1] < 0:
            return False
        blocks = request._blocks
        for index in range((len(request._ids) - 1) // self._block_size * self._reuses):
            if (block := self._pool.share(self._digest(request, index))) is None:
                break
            blocks.append(block)
        missing = self._blocks_for(len(request._ids)) - len(blocks)
        if missing > self._pool.free:
            self._release_blocks(request)
            return False
        request._cached = len(blocks) * self._block_size
        blocks += [self._pool.take() for _ in range(missing)]
        if request._seat < 0:
            request._seat = self._free_seats.pop()
        self.tables[request._seat, : len(blocks)] = blocks
        return True

    def _advance(self, request: Request, budget: int) -> tuple[Request, int]:
        start, size = request._cached, self._block_size
        request._cached = end = min(len(request._ids), start + budget)
        if self._reuses:
            # Named before they are written: within a step, all writes land before any read.
            known = end - (request._ids[end - 1] < 0)
            for index in range(max(start - 1, 0) // size, known // size):
                self._pool.name(request._blocks[index], self._digest(request, index))
        return request, end - start

    def _digest(self, request: Request, index: int) -> bytes:
        digests, size = request._digests, self._block_size
        while (count := len(digests)) <= index:
            ids = request._ids[count * size : (count + 1) * size]
            digests.append(digest_of(digests[-1] if digests else b"", ids))
        return digests[index]

"""Continuous batching: which tokens of which requests make the next step. Oldest first."""

from collections import OrderedDict

import numpy as np

from accel.runtime.blocks import BlockPool, hash_block
from accel.runtime.request import Request

MAX_CLIPS_A_STEP = 16  # bounds the encoder's activations, as the token budget does the decoder's


class Scheduler:
    """Gives each running request a request slot, which is its row of the block `tables`.

    Attributes:
        requests: all that are unfinished, oldest first. Each is `waiting` or `running`.
    """

    def __init__(
        self,
        *,
        num_blocks: int,
        block_size: int,
        max_num_seqs: int,
        token_budget: int,
        max_len: int,
        caches_prefixes: bool,
    ) -> None:
        self._num_blocks, self._block_size = num_blocks, block_size
        self._budget, self._caches_prefixes = token_budget, caches_prefixes
        self.tables = np.zeros((max_num_seqs, self._blocks_for(max_len)), np.int32)
        self.requests: dict[Request, None] = {}
        self.reset()

    def reset(self) -> None:
        """Preempts every request and forgets the cache. It relies on `requests` alone."""
        for request in self.requests:
            request._blocks, request._cached = [], 0
        # Dicts serve as queues, so that removing a request takes constant time.
        self.waiting: OrderedDict[Request, None] = OrderedDict(self.requests)
        self.running: dict[Request, None] = {}
        self._pool = BlockPool(self._num_blocks)
        taken = {request._slot for request in self.requests}
        self._free_slots = sorted(set(range(len(self.tables))) - taken, reverse=True)

    def add(self, request: Request) -> None:
        self.requests[request] = self.waiting[request] = None

    def next_step(self) -> list[tuple[Request, int]]:
        """Each request with its count of new tokens, which from now on count as cached."""
        step: list[tuple[Request, int]] = []
        budget, waited = self._budget, len(self.waiting)
        for request in list(self.running):
            if not budget or request not in self.running:  # the rest were preempted
                break
            if len(request._ids) < request._max_len and self._make_room(request):
                step.append(self._advance(request, budget))
                budget -= step[-1][1]
        clips = 0
        has_preempted = len(self.waiting) > waited
        while budget and self.waiting and not has_preempted and clips < MAX_CLIPS_A_STEP:
            if not self._admit(request := next(iter(self.waiting))):
                break
            self.running[request] = self.waiting.pop(request)
            step.append(self._advance(request, budget))
            budget -= step[-1][1]
            clips += request._features is not None
        return step

    def remove(self, request: Request) -> None:
        for queue in (self.requests, self.waiting, self.running):
            queue.pop(request, None)
        self._release_blocks(request)
        if request._slot >= 0:
            self._free_slots.append(request._slot)
        request._slot, request._features = -1, None

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)

    def _make_room(self, request: Request) -> bool:
        """Finds a block for the next token by preempting the youngest, perhaps this request."""
        if len(request._blocks) * self._block_size >= len(request._ids):
            return True
        while not self._pool.free:
            if self._preempt() is request:
                return False
        block = self.tables[request._slot, len(request._blocks)] = self._pool.allocate()
        request._blocks.append(block)
        return True

    def _preempt(self) -> Request:
        """The youngest request will be recomputed. It keeps its slot, and so its encoded audio."""
        request, _ = self.running.popitem()
        self._release_blocks(request)
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)
        return request

    def _release_blocks(self, request: Request) -> None:
        self._pool.release(request._blocks)
        request._blocks, request._cached = [], 0

    def _admit(self, request: Request) -> bool:
        if (request._slot < 0 and not self._free_slots) or request._ids[-1] < 0:
            return False
        blocks = request._blocks
        for index in range((len(request._ids) - 1) // self._block_size * self._caches_prefixes):
            if (block := self._pool.share(self._block_hash(request, index))) is None:
                break
            blocks.append(block)
        missing = self._blocks_for(len(request._ids)) - len(blocks)
        if missing > self._pool.free:
            self._release_blocks(request)
            return False
        request._cached = len(blocks) * self._block_size
        blocks += [self._pool.allocate() for _ in range(missing)]
        if request._slot < 0:
            request._slot = self._free_slots.pop()
        self.tables[request._slot, : len(blocks)] = blocks
        return True

    def _advance(self, request: Request, budget: int) -> tuple[Request, int]:
        start, size = request._cached, self._block_size
        request._cached = end = min(len(request._ids), start + budget)
        if self._caches_prefixes:
            # Blocks may be shared before they are written, as a step writes before it reads.
            known = end - (request._ids[end - 1] < 0)
            for index in range(max(start - 1, 0) // size, known // size):
                self._pool.cache(request._blocks[index], self._block_hash(request, index))
        return request, end - start

    def _block_hash(self, request: Request, index: int) -> bytes:
        hashes, size = request._block_hashes, self._block_size
        while (count := len(hashes)) <= index:
            ids = request._ids[count * size : (count + 1) * size]
            hashes.append(hash_block(hashes[-1] if hashes else b"", ids))
        return hashes[index]

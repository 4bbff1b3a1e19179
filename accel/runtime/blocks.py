"""Which cache blocks are in use, and which still hold a prefix that may come again."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence


def digest_of(previous: bytes, ids: Sequence[int]) -> bytes:
    return hashlib.sha256(previous + array("q", ids).tobytes()).digest()


class BlockPool:
    def __init__(self, count: int) -> None:
        self._users = [0] * count
        self._fresh = list(reversed(range(count)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # named and unused, oldest first
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._fresh) + len(self._idle)

    def take(self) -> int:
        if self._fresh:
            block = self._fresh.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            del self._by_digest[self._digests.pop(block)]
        self._users[block] = 1
        return block

    def share(self, digest: bytes) -> int | None:
        block = self._by_digest.get(digest)
        if block is not None:
            self._users[block] += 1
            self._idle.pop(block, None)
        return block

    def name(self, block: int, digest: bytes) -> None:
        if self._by_digest.setdefault(digest, block) == block:
            self._digests[block] = digest

    def release(self, blocks: Sequence[int]) -> None:
        """The last go first, so that a prefix outlives what followed it."""
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block]:
                continue
            if block in self._digests:
                self._idle[block] = None
            else:
                self._fresh.append(block)

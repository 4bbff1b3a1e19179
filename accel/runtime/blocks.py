"""The cache's blocks: reference counts, and prefix caching with LRU eviction."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence


def hash_block(parent_hash: bytes, ids: Sequence[int]) -> bytes:
    return hashlib.sha256(parent_hash + array("q", ids).tobytes()).digest()


class BlockPool:
    def __init__(self, count: int) -> None:
        self._ref_counts = [0] * count
        self._empty = list(reversed(range(count)))
        self._evictable: OrderedDict[int, None] = OrderedDict()  # cached but unused, oldest first
        self._by_hash: dict[bytes, int] = {}
        self._hashes: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._empty) + len(self._evictable)

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._by_hash[self._hashes.pop(block)]
        self._ref_counts[block] = 1
        return block

    def share(self, block_hash: bytes) -> int | None:
        """Takes a reference to the cached block with this hash, if there is one."""
        block = self._by_hash.get(block_hash)
        if block is not None:
            self._ref_counts[block] += 1
            self._evictable.pop(block, None)
        return block

    def cache(self, block: int, block_hash: bytes) -> None:
        if self._by_hash.setdefault(block_hash, block) == block:
            self._hashes[block] = block_hash

    def release(self, blocks: Sequence[int]) -> None:
        """Releases in reverse, so that a prefix is evicted after the blocks that follow it."""
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            if block in self._hashes:
                self._evictable[block] = None
            else:
                self._empty.append(block)

"""Device code: block-sparse attention, which walks a row's marked blocks as if they were adjacent.

A row's list has a count for each block and one more, of the marked blocks before it. Then come the
marked blocks' numbers.
"""

import triton
import triton.language as tl

from accel.kernels.triton.keys import Keys

AT_ONCE = tl.constexpr(512)  # blocks


@triton.jit
def list_blocks(
    block_mask: tl.tensor,
    lists: tl.tensor,
    mask_strides: tl.tuple,
    is_given: tl.tensor,
    heads: tl.tensor,
    query_blocks: tl.tensor,
    key_blocks: tl.tensor,
    T: tl.constexpr,
) -> None:
    """One program per row of the mask. Without one, every block is marked."""
    row = tl.program_id(0).to(tl.int64)
    lists += row * (2 * key_blocks + 1)
    block_mask += row // query_blocks // heads * mask_strides[0]
    block_mask += row // query_blocks % heads * mask_strides[1]
    block_mask += row % query_blocks * mask_strides[2]
    total = key_blocks * 0
    tl.store(lists, total)
    for start in range(0, key_blocks, AT_ONCE):
        blocks = start + tl.arange(0, AT_ONCE)
        exists = blocks < key_blocks
        is_marked = exists
        if is_given != 0:
            is_marked = tl.load(block_mask + blocks * mask_strides[3], exists, 0) != 0
        counts = total + tl.cumsum(is_marked.to(tl.int32), 0)
        tl.store(lists + 1 + blocks, counts, exists)
        tl.store(lists + key_blocks + counts, blocks, is_marked)
        total = tl.max(counts)


@triton.jit
def marked_before(keys: Keys, key: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """How many keys before this one lie in marked blocks."""
    counts, within = keys.table + key // T.sparse_block, key % T.sparse_block
    before = tl.load(counts)
    return before * T.sparse_block + (tl.load(counts + 1, within > 0, 0) - before) * within


@triton.jit
def marked_key(keys: Keys, rank: tl.tensor, exists: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """The inverse of `marked_before`."""
    block = tl.load(keys.table + keys.num_blocks + 1 + rank // T.sparse_block, exists, 0)
    return block * T.sparse_block + rank % T.sparse_block


@triton.jit
def is_marked(keys: Keys, index: tl.tensor, exists: tl.tensor, T: tl.constexpr) -> tl.tensor:
    counts = keys.table + index // T.sparse_block
    return tl.load(counts + 1, exists, 0) > tl.load(counts, exists, 0)

"""Device code: storing new keys and values in the cache."""

import triton
import triton.language as tl

from accel.kernels.triton.softmax import load_rows


@triton.jit
def write_cache(
    k: tl.tensor,
    v: tl.tensor,
    k_cache: tl.tensor,
    v_cache: tl.tensor,
    slots: tl.tensor,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    k_cache_strides: tl.tuple,
    v_cache_strides: tl.tuple,
    num_blocks: tl.tensor,
    T: tl.constexpr,
) -> None:
    """One program per row and `written_heads` heads. A slot outside the cache is skipped."""
    parts = (T.kv_heads + T.written_heads - 1) // T.written_heads
    row = (tl.program_id(0) // parts).to(tl.int64)
    heads = (tl.program_id(0) % parts * T.written_heads + tl.arange(0, T.written_heads)).to(
        tl.int64
    )
    slot = tl.load(slots + row).to(tl.int64)
    block, within = slot // T.block_size, slot % T.block_size
    exists = (heads < T.kv_heads) & (slot >= 0) & (block < num_blocks)

    k_rows = k + row * k_strides[1] + heads * k_strides[2]
    v_rows = v + row * v_strides[1] + heads * v_strides[2]
    keys = load_rows(k_rows, exists, k_strides[3], T.head_size, T.head_width, T)
    values = load_rows(v_rows, exists, v_strides[3], T.value_size, T.value_width, T)
    _store(k_cache, k_cache_strides, block, within, heads, exists, keys, T.head_size, T)
    _store(v_cache, v_cache_strides, block, within, heads, exists, values, T.value_size, T)


@triton.jit
def _store(
    cache: tl.tensor,
    strides: tl.tuple,
    block: tl.tensor,
    within: tl.tensor,
    heads: tl.tensor,
    exists: tl.tensor,
    values: tl.tensor,
    SIZE: tl.constexpr,
    T: tl.constexpr,
) -> None:
    rows = cache + block * strides[0] + within * strides[1] + heads * strides[2]
    columns = tl.arange(0, values.shape[1])[None, :]
    wanted = exists[:, None] & (columns < SIZE)
    if T.is_strided:
        columns = columns.to(tl.int64) * strides[3]
    tl.store(rows[:, None] + columns, values, wanted)

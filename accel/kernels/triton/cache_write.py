"""Device code: storing new keys and values in the cache, quantised if it is."""

import triton
import triton.language as tl

from accel.kernels.triton.arguments import Scales
from accel.kernels.triton.rows import load_rows, quantize


@triton.jit
def write_cache(
    new_k: tl.tensor,
    new_v: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    slots: tl.tensor,
    new_k_strides: tl.tuple,
    new_v_strides: tl.tuple,
    k_strides: tl.tuple,
    v_strides: tl.tuple,
    scales: Scales,
    num_blocks: tl.tensor,
    T: tl.constexpr,
) -> None:
    """One program per row and `written_heads` heads. A slot outside the cache is skipped."""
    parts = (T.kv_heads + T.written_heads - 1) // T.written_heads
    row = (tl.program_id(0) // parts).to(tl.int64)
    heads = tl.program_id(0) % parts * T.written_heads + tl.arange(0, T.written_heads)
    slot = tl.load(slots + row).to(tl.int64)
    block = slot // T.block_size
    exists = (heads < T.kv_heads) & (slot >= 0) & (block < num_blocks)
    place = row, block, slot % T.block_size, heads.to(tl.int64), exists

    scale = scales.key, scales.key_stride
    _copy(new_k, new_k_strides, k, k_strides, scale, place, T.head_size, T)
    if not T.is_latent:
        scale = scales.value, scales.value_stride
        _copy(new_v, new_v_strides, v, v_strides, scale, place, T.value_size, T)


@triton.jit
def _copy(
    new: tl.tensor,
    new_strides: tl.tuple,
    cache: tl.tensor,
    strides: tl.tuple,
    scale: tl.tuple,
    place: tl.tuple,
    SIZE: tl.constexpr,
    T: tl.constexpr,
) -> None:
    row, block, within, heads, exists = place
    new += row * new_strides[1] + heads * new_strides[2]
    values = load_rows(new, exists, new_strides[3], 0, T.written_width, SIZE, T)
    if T.is_quantized:
        values = quantize(values, tl.load(scale[0] + heads * scale[1], exists, 1), T)
    rows = cache + block * strides[0] + within * strides[1] + heads * strides[2]
    columns = tl.arange(0, T.written_width)[None, :]
    wanted = exists[:, None] & (columns < SIZE)
    if T.is_strided:
        columns = columns.to(tl.int64) * strides[3]
    tl.store(rows[:, None] + columns, values, wanted)

"""Device code: loading rows of a head, and taking them to and from 8 bits."""

import triton
import triton.language as tl

FP8_MAX = tl.constexpr(448.0)
FP8_NAN = tl.constexpr(0x7F)


@triton.jit
def load_rows(
    rows: tl.tensor,
    exists: tl.tensor,
    stride: tl.tensor,
    FIRST: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    T: tl.constexpr,
) -> tl.tensor:
    """`WIDTH` columns from `FIRST`. Zero where a row does not exist, and from column `SIZE` on."""
    columns = FIRST + tl.arange(0, WIDTH)[None, :]
    wanted = exists[:, None]
    if SIZE < FIRST + WIDTH:
        wanted &= columns < SIZE
    if T.is_strided:
        columns = columns.to(tl.int64) * stride
    return tl.load(rows[:, None] + columns, wanted, 0)


@triton.jit
def widen(stored: tl.tensor, DTYPE: tl.constexpr, T: tl.constexpr) -> tl.tensor:
    """Exactly, and without the scale. A cache of either 8-bit type is read as int8."""
    if T.is_fp8 and T.converts_fp8:
        stored = stored.to(tl.float8e4nv, bitcast=True)
    elif T.is_fp8:  # the same fields in float16 give a 256th of the value, subnormal or not
        half = ((stored.to(tl.int16) << 7) & -0x4080).to(tl.float16, bitcast=True) * 256
        stored = tl.where((stored & FP8_NAN) == FP8_NAN, float("nan"), half)
    if T.is_fp8 and tl.bfloat16 == DTYPE:  # by way of float32, as the direct instruction is slow
        stored = stored.to(tl.float16).to(tl.float32)
    return stored.to(DTYPE)


@triton.jit
def quantize(rows: tl.tensor, scales: tl.tensor, T: tl.constexpr) -> tl.tensor:
    """Gives the bits of `attn/quantize.py`. Adding a large number rounds a small one to even."""
    rows, scales = tl.broadcast(rows.to(tl.float32), scales[:, None])
    x = tl.div_rn(rows, scales)
    is_nan = x != x
    if T.is_fp8:
        size = tl.minimum(tl.abs(x), FP8_MAX)
        normal = ((_bits(size) + 0x7FFFF + ((_bits(size) >> 20) & 1)) >> 20) - (120 << 3)
        code = tl.where(size < 2.0**-6, _bits(size + 2.0**14), normal) & 0x7F
        code = tl.where(is_nan, FP8_NAN, code) | ((_bits(x) >> 24) & 0x80)
    else:
        code = _bits(tl.where(is_nan, 0.0, tl.minimum(tl.maximum(x, -128.0), 127.0)) + 1.5 * 2**23)
    return code.to(tl.int8)


@triton.jit
def _bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.int32, bitcast=True)

"""Device code: the layer operators. Inputs have unbroken rows, and outputs are contiguous."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@triton.jit
def _await_inputs(PDL: tl.constexpr) -> None:
    """Lets the next kernel start, and waits until those before this one have ended."""
    if PDL:
        gdc_launch_dependents()
        gdc_wait()


@triton.jit
def norm_rows(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    total: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program per row. It rounds where the plain operator does."""
    _await_inputs(PDL)
    columns = tl.arange(0, WIDTH)
    places, exists = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    row, scales = tl.load(x + places, exists, 0), tl.load(weight + columns, exists, 0)
    if residual is not None:
        row = (row.to(tl.float32) + tl.load(residual + places, exists, 0)).to(row.dtype)
        tl.store(total + places, row, exists)
    exact = row.to(tl.float32)
    normed = exact * tl.rsqrt(tl.sum(exact * exact) / SIZE + eps)
    tl.store(out + places, normed.to(row.dtype).to(tl.float32) * scales, exists)


@triton.jit
def rotate_heads(
    q: tl.tensor,
    k: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    Q_HEADS: tl.constexpr,
    K_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program per token and block of its columns."""
    _await_inputs(PDL)
    token = tl.program_id(0).to(tl.int64)
    places = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    columns = places % SIZE
    turns, is_first = columns < 2 * HALF, columns < HALF
    cosines = tl.load(cos + token * 2 * HALF + columns, turns, 1).to(tl.float32)
    sines = tl.load(sin + token * 2 * HALF + columns, turns, 0).to(tl.float32)
    sines, partners = tl.where(is_first, -sines, sines), places + tl.where(is_first, HALF, -HALF)
    exists, row = places < Q_HEADS * SIZE, q + token * q_stride
    turned = tl.load(row + places, exists, 0) * cosines
    turned += tl.load(row + partners, exists & turns, 0) * sines
    tl.store(q_out + token * Q_HEADS * SIZE + places, turned, exists)
    exists, row = places < K_HEADS * SIZE, k + token * k_stride
    turned = tl.load(row + places, exists, 0) * cosines
    turned += tl.load(row + partners, exists & turns, 0) * sines
    tl.store(k_out + token * K_HEADS * SIZE + places, turned, exists)


@triton.jit
def gate_rows(
    x: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    """One program per row and block of its `SIZE` output columns."""
    _await_inputs(PDL)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x + row * 2 * SIZE + columns, columns < SIZE, 0).to(tl.float32)
    up = tl.load(x + row * 2 * SIZE + SIZE + columns, columns < SIZE, 0).to(tl.float32)
    tl.store(out + row * SIZE + columns, gate * tl.sigmoid(gate) * up, columns < SIZE)


@triton.jit
def multiply_row(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    out: tl.tensor,
    OUTPUTS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program per `ROWS` outputs. Its weights load while earlier kernels still run."""
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)
    weights = weight + tl.minimum(rows, OUTPUTS - 1).to(tl.int64)[:, None] * SIZE + columns
    tile = tl.load(weights, columns[None, :] < SIZE, 0, eviction_policy="evict_first")
    _await_inputs(PDL)
    exists = rows < OUTPUTS
    if residual is not None:
        before = tl.load(residual + rows, exists, 0)
    terms = tile.to(tl.float32) * tl.load(x + columns[None, :], columns[None, :] < SIZE, 0)
    total = tl.sum(terms, 1)
    if bias is not None:
        total += tl.load(bias + rows, exists, 0)
    if residual is not None:
        total = total.to(before.dtype).to(tl.float32) + before
    tl.store(out + rows, total, exists)

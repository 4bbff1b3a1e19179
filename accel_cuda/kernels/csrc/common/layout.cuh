// Where a matrix's elements lie, in registers and in shared memory.
#pragma once

#include "common/ptx.cuh"

// A fragment is a thread's part of a warp's 16 rows, as mma and WGMMA leave it: rows `lane / 4`
// and `lane / 4 + 8`, and two of every eight columns. These give the row (0 or 1) of register `i`,
// and its column counted from `first_column()`.
DEVICE constexpr int row_of(int i) { return i / 2 % 2; }
DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }
DEVICE int first_column() { return lane_id() % 4 * 2; }

// These reduce over the four lanes that hold one row.
DEVICE float row_reduce_max(float x) {
  UNROLL for (int i = 1; i <= 2; ++i) x = fmaxf(x, __shfl_xor_sync(FULL_WARP, x, i));
  return x;
}

DEVICE float row_reduce_sum(float x) {
  UNROLL for (int i = 1; i <= 2; ++i) x += __shfl_xor_sync(FULL_WARP, x, i);
  return x;
}

// The queries of a thread's two rows. A tile's rows count tokens times the heads of a GQA group.
template <class T>
struct QueryRows {
  int kv_head, first_position;  // of the tile
  u32 row;                      // the first of the thread's two

  DEVICE int head(int r) const { return kv_head * T::GROUP + (row + 8 * r) % T::GROUP; }
  DEVICE int query(int r) const { return (row + 8 * r) / T::GROUP; }
  DEVICE int position(int r) const { return first_position + query(r); }
};

// A tile in shared memory is a list of panels, each 64 columns (128 bytes) wide. A row's 16-byte
// chunks are permuted by the row's number: the 128-byte swizzle, which avoids bank conflicts.
DEVICE u32 swizzled(u32 tile, int panel_bytes, int row, int chunk) {
  return tile + chunk / 8 * panel_bytes + row * 128 + ((chunk ^ row) & 7) * 16;
}

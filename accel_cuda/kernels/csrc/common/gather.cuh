// Gathers keys or values from a paged cache with `cp.async`, row by row, so any block size will do.
#pragma once

#include "common/paged_kv.cuh"

// The block of this lane's key, among ROWS keys from `key`; -1 from `end` on. A quarter warp holds
// the blocks of the rows that it copies, which are every fourth.
template <class T, int ROWS>
DEVICE int lane_block(const Problem& p, int kv_offset, int key, int end) {
  key += (u32)lane_id() % (ROWS / 4) * 4 + (u32)lane_id() / 8;
  return key < end ? block_of<T>(p, kv_offset, key) : -1;
}

// Where this lane starts to read one KV head.
DEVICE const char* lane_source(const PagedCache& cache, int kv_head) {
  const char* source = cache.data + kv_head * cache.head_bytes + (u32)lane_id() % 8 * 16;
  asm("" : "+l"(source));  // or the compiler would add its terms again for each row
  return source;
}

// A warp starts to copy ROWS keys from `key` into a swizzled tile, which is aligned to 1024 bytes.
// Each quarter warp takes 128 bytes of a row. `source` and `block` come from the two above. Zeros
// fill a row whose block is not in the cache, and the 16-bit columns from SIZE on.
template <class T, int ROWS, int SIZE, bool IS_READ_ONCE>
DEVICE void gather_rows(u32 tile, int panel_bytes, const PagedCache& cache, const char* source,
                        int key, int block) {
  static_assert(ROWS % 8 == 0 && ROWS <= 32, "each row has a lane that knows its block");
  const u32 quarter = (u32)lane_id() / 8, chunk = (u32)lane_id() % 8;
  u32 blocks[ROWS / 4];
  UNROLL for (int i = 0; i < ROWS / 4; ++i) blocks[i] = __shfl_sync(FULL_WARP, block, i, 8);
  // This is `swizzled` for two rows, from which all others lie a constant away.
  const u32 first = tile + lane_id() * 16;
  const u32 to[2] = {first ^ quarter * 16, first ^ (quarter + 4) * 16};
  u32 offset = offset_in_block<T>(key + quarter);
  UNROLL for (int i = 0; i < ROWS / 4; ++i) {
    const char* from = source + blocks[i] * cache.block_bytes + offset * cache.token_bytes;
    UNROLL for (int panel = 0; 64 * panel < SIZE; ++panel) {
      const bool has_column = 64 * panel + 64 <= SIZE || 64 * panel + 8 * chunk < SIZE;
      cp_async_line<IS_READ_ONCE>(to[i % 2] + i * 512 + panel * panel_bytes, from + panel * 128,
                                  has_column && blocks[i] < cache.blocks);
    }
    offset += 4 % T::BLOCK_SIZE;
    if (offset >= T::BLOCK_SIZE) offset -= T::BLOCK_SIZE;
  }
}

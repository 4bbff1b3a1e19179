// Widens an 8-bit cache's rows to 16 bits, exactly, on their way into a K or V tile.
#pragma once

#include "sm90/traits.cuh"

// Bytes 2 * PAIR and the next, as two elements of `To`.
template <class T, class To, int PAIR>
DEVICE u32 widen_pair(u32 bytes) {
  u32 pair;
  if constexpr (T::INT8_CACHE && To::BF16) {
    // As a mantissa, the low seven bits add to 128, and the sign bit turns 128 into 256.
    const u32 spread = __byte_perm(bytes, 0x43434343, PAIR ? 0x4342 : 0x4140);
    asm("sub.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(spread & 0xff7fff7f), "r"(spread & 0xff80ff80));
  } else if constexpr (T::INT8_CACHE) {
    // As a mantissa, the byte plus 128 adds to 1024.
    const u32 spread = __byte_perm(bytes ^ 0x80808080, 0x64646464, PAIR ? 0x4342 : 0x4140);
    asm("sub.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(spread), "r"(0x64806480));
  } else {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((u16)(bytes >> 16 * PAIR)));
    if constexpr (To::BF16) {
      const float low = to_float<Half>(pair), high = to_float<Half>(pair >> 16);
      pair = __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
    }
  }
  return pair;
}

// One warp gathers halves of KV tiles into a ring of slots, and widens each once it has landed.
template <class T, bool VALUES>
struct Widener {
  using To = Element<T::BF16 && !VALUES>;
  static constexpr int ROWS = T::TILE_KEYS / 2, PANELS = VALUES ? T::V_PANELS : T::K_PANELS;
  static constexpr int PANEL_BYTES = ROWS * 128, SLOT_BYTES = (PANELS + 1) / 2 * PANEL_BYTES;

  SharedStorage<T>& shared;
  u32 gathered = 0, widened = 0;  // halves
  PipelineState<T::KV_STAGES> state;

  DEVICE u32 slot(u32 half) const {
    constexpr int VALUE_BYTES = T::SLOTS * ((T::V_PANELS + 1) / 2) * PANEL_BYTES;
    return spare_memory(shared) + (VALUES ? 0 : VALUE_BYTES) + half % T::SLOTS * SLOT_BYTES;
  }

  // Gives a free slot. `commit` must follow its copies.
  DEVICE u32 acquire() {
    if (gathered - widened == T::SLOTS) {
      asm volatile("cp.async.wait_group %0;" ::"n"(T::SLOTS - 1) : "memory");
      widen_oldest();
    }
    return slot(gathered++);
  }
  DEVICE void commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

  // The ring may stay filled only while there is more to gather, as the consumers wait for it.
  template <class HasWork>
  DEVICE void drain_until(HasWork has_work) {
    NO_UNROLL while (gathered != widened && !has_work()) cp_async_wait_all(), widen_oldest();
  }

  // A quarter warp takes one chunk of eight rows, which the swizzle spreads over all banks.
  DEVICE void widen_oldest() {
    Pipeline<T::KV_STAGES>& pipeline = VALUES ? shared.v_pipeline : shared.k_pipeline;
    const u32 half = widened % 2, row = (u32)lane_id() % 8, quarter = (u32)lane_id() / 8;
    const u32 tile = smem_address(VALUES ? shared.v[state.stage] : shared.k[state.stage]);
    const u32 from = swizzled(slot(widened++), 0, row, quarter);
    const u32 to = swizzled(tile + half * PANEL_BYTES, 0, row, 2 * quarter);
    if (!half) state.wait_empty(pipeline);
    __syncwarp();
    UNROLL for (int panel = 0; panel < PANELS; ++panel) {
      uint4 chunks[ROWS / 8];
      UNROLL for (int i = 0; i < ROWS / 8; ++i) {
        chunks[i] = smem_load_16_bytes((from ^ panel % 2 * 64) + panel / 2 * PANEL_BYTES + i * 1024);
      }
      UNROLL for (int i = 0; i < ROWS / 8; ++i) {
        const int offset = panel * T::KV_PANEL_BYTES + i * 1024;
        store(to + offset, chunks[i].x, chunks[i].y);
        store((to ^ 16) + offset, chunks[i].z, chunks[i].w);
      }
    }
    __syncwarp();
    if (half) pipeline.full[state.stage].arrive(), state.advance();
  }

  static DEVICE void store(u32 to, u32 low, u32 high) {
    smem_store_16_bytes(to, {widen_pair<T, To, 0>(low), widen_pair<T, To, 1>(low),
                             widen_pair<T, To, 0>(high), widen_pair<T, To, 1>(high)});
  }
};

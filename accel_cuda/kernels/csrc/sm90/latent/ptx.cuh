// The instructions that only the latent kernel uses.
#pragma once

#include "sm90/tma.cuh"

// A branch would make the compiler take the warp's loop counters out of uniform registers.
DEVICE int load_if(bool is_wanted, const int* from, int otherwise) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.b32 %0, [%1];}"
               : "+r"(otherwise)
               : "l"(from), "r"((u32)is_wanted));
  return otherwise;
}

DEVICE void prefetch_l1(const void* at) { asm volatile("prefetch.global.L1 [%0];" ::"l"(at)); }

DEVICE void smem_store(u32 to, uint4 x) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(x.x), "r"(x.y), "r"(x.z),
               "r"(x.w)
               : "memory");
}

DEVICE void smem_store_fragment(u32 to, uint4 x) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to),
               "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w)
               : "memory");
}

// It has no branch, so that it may stand among WGMMAs.
DEVICE void arrive_if(bool is_due, Barrier& barrier) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}"
               :
               : "r"(barrier.address()), "r"((u32)is_due)
               : "memory");
}

// Whether `wait` would return at once. The whole warp gets one answer.
DEVICE bool is_complete(Barrier& barrier, int phase) {
  u32 is_done;
  asm volatile(
      "{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
      : "=r"(is_done)
      : "r"(barrier.address()), "r"(phase)
      : "memory");
  return __all_sync(FULL_WARP, is_done);
}

// The box is 64 columns, by eight tokens, by all panels of a row.
DEVICE void tma_load_band(u32 to, const TensorMap& map, Barrier& full, int token, int kv_head,
                          int block, bool is_read_once) {
  constexpr u64 EVICT_NORMAL = 0x1000ull << 48, EVICT_FIRST = 0x12f0ull << 48;
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {0, %3, 0, %4, %5}], [%2], %6;" ::"r"(to),
      "l"(&map), "r"(full.address()), "r"(token), "r"(kv_head), "r"(block),
      "l"(is_read_once ? EVICT_FIRST : EVICT_NORMAL)
      : "memory");
}

DEVICE void wgmma_wait_but_last() { asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory"); }

// The tensor memory accelerator (TMA), which copies a box of a tensor into shared memory.
#pragma once

#include "sm90/pipeline.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// What lies outside the tensor arrives as zeros. L2 evicts lines that are read once first.
DEVICE void tma_load(u32 to, const TensorMap& map, Barrier& full, int column, int inner, int middle,
                     int outer, bool is_read_once = false) {
  constexpr u64 EVICT_NORMAL = 0x1000ull << 48, EVICT_FIRST = 0x12f0ull << 48;
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(to),
      "l"(&map), "r"(full.address()), "r"(column), "r"(inner), "r"(middle), "r"(outer),
      "l"(is_read_once ? EVICT_FIRST : EVICT_NORMAL)
      : "memory");
}

// What lies outside the tensor is left out.
DEVICE void tma_store(u32 from, const TensorMap& map, int column, int inner, int middle,
                      int outer) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];"
               :
               : "r"(from), "l"(&map), "r"(column), "r"(inner), "r"(middle), "r"(outer)
               : "memory");
}

// Waits until this thread's stores have read their shared memory.
DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Brings a box into L2.
DEVICE void tma_prefetch(const TensorMap& map, int column, int inner, int middle, int outer) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(column), "r"(inner), "r"(middle), "r"(outer)
               : "memory");
}

DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Orders ordinary stores and `cp_async` before later TMA and WGMMA accesses to shared memory.
DEVICE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// True in one lane of the warp.
DEVICE bool elect_one() {
  u32 is_elected;
  asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p;}" : "=r"(is_elected));
  return is_elected;
}

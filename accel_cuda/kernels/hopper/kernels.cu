// `variant.py` puts the constants before this file, and the decode kernel after it.

#include "ptx.cuh"
#include "products.cuh"
#include "layout.cuh"
#include "dealer.cuh"
#include "loaders.cuh"
#include "softmax.cuh"
#include "store.cuh"
#include "compute.cuh"
#include "join.cuh"

// One block per multiprocessor, which lives until no item is left.
extern "C" __global__ void __launch_bounds__(128 * (WARPGROUPS + 1), 1)
    attend(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  constexpr int WARPS = 4 * WARPGROUPS;
  const int warp = uniform(threadIdx.x / 32);
  let_next_kernel_start();
  if (!DENSE && warp == 4) prefetch_work(p.call);
  // A graph holds this launch even for steps that leave it nothing. Then one block keeps the order
  // of kernels, and the others make room for the next. No kernel writes the count.
  if (PAGED && !p.section && !p.call.work[0]) {
    if (!blockIdx.x) wait_for_previous_kernel();
    return;
  }
  if (lane_id() == 0) {
    if (warp == 0) shared.item_ring.init(1, WARPS + 3), shared.wants_item.init(1);
    if (warp == 1) prefetch(p.k_map), shared.k_ring.init(1, WARPS);
    if (warp == 2) prefetch(p.v_map), shared.v_ring.init(1, WARPS);
    if (warp == 3) prefetch(p.q_map), shared.q_ring.init(1, WARPS);
    fence_for_tensor_cores();
  }
  __syncthreads();
  wait_for_previous_kernel();
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(WARPGROUPS == 2 ? 40 : 32));
    if (warp == 0) deal_items(p, shared);
    else if (warp == 1) load_tiles<false>(p, shared);
    else if (warp == 2) load_tiles<true>(p, shared);
    else load_queries(p, shared);
  } else {
    constexpr int REGISTERS = WARPGROUPS == 2 ? 232 : WARPGROUPS == 3 ? 160 : 112;
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
    Warpgroup{p, shared, warp / 4 - 1, warp % 4}.run();
  }
}

extern "C" __global__ void __launch_bounds__(128) merge(const __grid_constant__ Call call) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  merge_slots(call);
}

struct Rows {
  const u16* from;
  u16* cache;
  i64 from_token, from_head, cache_block, cache_token, cache_head;
};

struct Write {
  Rows keys, values;
  const int* slots;
  int kv_heads, blocks;
};

// One block per new token.
extern "C" __global__ void __launch_bounds__(256) write(const __grid_constant__ Write w) {
  constexpr int KEY_CHUNKS = HEAD / 8, CHUNKS = KEY_CHUNKS + VALUE_HEAD / 8;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int slot = w.slots[blockIdx.x], block = slot / BLOCK_SIZE, token = slot % BLOCK_SIZE;
  if (slot < 0 || block >= w.blocks) return;
  for (u32 i = threadIdx.x; i < w.kv_heads * CHUNKS; i += 256) {
    int head = i / CHUNKS, chunk = i % CHUNKS;
    const Rows& r = chunk < KEY_CHUNKS ? w.keys : w.values;
    int column = 8 * (chunk < KEY_CHUNKS ? chunk : chunk - KEY_CHUNKS);
    u16* to = r.cache + block * r.cache_block + token * r.cache_token + head * r.cache_head;
    *(uint4*)(to + column) =
        *(const uint4*)(r.from + blockIdx.x * r.from_token + head * r.from_head + column);
  }
}

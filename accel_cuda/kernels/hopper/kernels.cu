// The three kernels. `variant.py` puts their constants and the matrix products before this file.

#include "ptx.cuh"
#include "products.cuh"
#include "layout.cuh"
#include "dealer.cuh"
#include "loaders.cuh"
#include "softmax.cuh"
#include "store.cuh"
#include "compute.cuh"

// One block per multiprocessor, which lives until no item is left.
extern "C" __global__ void __launch_bounds__(128 * (WARPGROUPS + 1), 1)
    attend(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  Shared& shared = *(Shared*)memory;
  constexpr int WARPS = 4 * WARPGROUPS;
  const int warp = uniform(threadIdx.x / 32);
  if (lane_id() == 0) {
    if (warp == 0) shared.item_ring.init(1, WARPS + 3), shared.wants_item.init(1);
    if (warp == 1) prefetch(p.k_map), shared.k_ring.init(1, WARPS);
    if (warp == 2) prefetch(p.v_map), shared.v_ring.init(1, WARPS);
    if (warp == 3) prefetch(p.q_map), shared.q_ring.init(1, WARPS);
    fence_for_tensor_cores();
  }
  if (!DENSE && warp == 4) prefetch_work(p.call);
  __syncthreads();
  wait_for_previous_kernel();
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(WARPGROUPS == 2 ? 40 : 32));
    if (warp == 0) deal_items(p, shared);
    else if (warp == 1) load_tiles<false>(p, shared);
    else if (warp == 2) load_tiles<true>(p, shared);
    else load_queries(p, shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(WARPGROUPS == 2 ? 232 : 160));
    Warpgroup{p, shared, warp / 4 - 1, warp % 4}.run();
  }
}

// Each thread joins four columns of one head of one token, in a fixed order.
extern "C" __global__ void __launch_bounds__(128) merge(const __grid_constant__ Call call) {
  constexpr int QUADS = VALUE_HEAD / 4, AT_ONCE = 16;
  wait_for_previous_kernel();
  const u32 heads = call.kv_heads * GROUP, per_token = heads * QUADS;
  const u32 within = blockIdx.y * 128 + threadIdx.x, head = within / QUADS;
  if (within >= per_token) return;
  for (int index = blockIdx.x;; index += gridDim.x) {
    Merge merge = {index, index * call.pieces, call.pieces};
    // Read beside the count and not after it, which saves a trip to memory.
    if (!DENSE) *(int4*)&merge = ((const int4*)merges_of(call))[min(index, call.max_merges - 1)];
    if (index >= (DENSE ? call.batch * call.queries : call.work[1])) return;
    const float* lses = call.partial_lses + (i64)merge.first_slot * heads + head;
    const float4* parts = (const float4*)call.partials + (i64)merge.first_slot * per_token + within;
    float top = NO_SCORE, total = 0.f;
    if (SINKS && call.sinks) top = fmaxf(top, sink_of(call, head)), total = top > NO_SCORE;
    float4 sum = {};
    for (int first = 0; first < merge.slots; first += AT_ONCE) {
      float lse[AT_ONCE], raised = top;
      float4 part[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        bool exists = first + i < merge.slots;
        lse[i] = exists ? lses[(first + i) * heads] : -INFINITE;
        part[i] = exists ? parts[(i64)(first + i) * per_token] : float4{};
      }
      UNROLL for (int i = 0; i < AT_ONCE; ++i) raised = fmaxf(raised, lse[i]);
      float shrink = fast_exp2(top - raised);
      top = raised, total *= shrink;
      sum = {sum.x * shrink, sum.y * shrink, sum.z * shrink, sum.w * shrink};
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        float weight = fast_exp2(lse[i] - top);
        total += weight;
        sum.x += weight * part[i].x, sum.y += weight * part[i].y;
        sum.z += weight * part[i].z, sum.w += weight * part[i].w;
      }
    }
    float factor = total == 0.f ? 0.f : __fdividef(1.f, total);
    ((uint2*)call.out)[(i64)merge.token * per_token + within] = {
        pack(sum.x * factor, sum.y * factor), pack(sum.z * factor, sum.w * factor)};
    if (call.lse && within % QUADS == 0) {
      call.lse[(i64)merge.token * heads + head] = (top + __log2f(total)) * LN_2;
    }
  }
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

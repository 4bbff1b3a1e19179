// The decode kernel, for steps whose sequences each have at most 16 query rows per KV head. It is
// bound by memory, so it is built to start and end quickly: each warp loads its own keys, and the
// CTAs find their work and combine their partials themselves.
#pragma once

#include "common/warp_attention.cuh"
#include "sm90/params.cuh"
#include "generated/sm90_decode_params.cuh"

// After it come a K and a V tile for each warp, and then a partial for each warp.
template <class T>
struct alignas(1024) DecodeStorage {
  Barrier full[T::DECODE_WARPS][2];  // of K and of V
  StreamKRange range;
};

template <class T, bool VALUES>
DEVICE void load_warp_tile(const DecodeParams& p, const KvIterator<T>& at, u32 tile,
                           Barrier& full) {
  constexpr int PANELS = VALUES ? T::V_PANELS : T::K_PANELS, BOXES = KvIterator<T>::BOXES;
  __syncwarp();
  if constexpr (T::SMALL_BLOCKS) {
    const PagedCache& cache = VALUES ? p.v_cache : p.k_cache;
    gather_rows<T, T::WARP_KEYS, VALUES ? T::VALUE_HEAD_SIZE : T::HEAD_SIZE, true>(
        tile, WarpAttention<T>::PANEL_BYTES, cache, lane_source(cache, blockIdx.x), at.key,
        at.blocks[0]);
    full.arrive_after_cp_async();
  } else {
    if (!elect_one()) return;
    full.arrive_expect_tx(PANELS * WarpAttention<T>::PANEL_BYTES);
    UNROLL for (int n = 0; n < PANELS * BOXES; ++n) {
      const u32 token = offset_in_block<T>(at.key + n % BOXES * T::DECODE_BOX_KEYS);
      tma_load(tile + n * T::DECODE_BOX_KEYS * 128, VALUES ? p.v_map : p.k_map, full,
               n / BOXES * 64, token, blockIdx.x, at.blocks[n % BOXES], true);
    }
  }
}

template <class T>
DEVICE void run_decode_kernel(const DecodeParams& p) {
  static_assert(sizeof(DecodePartial<T>) <= T::DECODE_PARTIAL_BYTES, "decode.py sizes it");
  constexpr int PANEL_BYTES = WarpAttention<T>::PANEL_BYTES;
  constexpr int WARP_BYTES = (T::K_PANELS + T::V_PANELS) * PANEL_BYTES;
  extern __shared__ __align__(1024) char memory[];
  DecodeStorage<T>& shared = *(DecodeStorage<T>*)memory;
  const int warp = warp_uniform(threadIdx.x / 32);
  const u32 k_tile = smem_address(&shared + 1) + warp * WARP_BYTES;
  const u32 v_tile = k_tile + T::K_PANELS * PANEL_BYTES;
  auto* partials = (DecodePartial<T>*)((char*)(&shared + 1) + num_warps() * WARP_BYTES);
  auto& [k_full, v_full] = shared.full[warp];
  if (lane_id() == 0) {
    if (!T::SMALL_BLOCKS && warp < 2) prefetch_tensor_map(warp ? p.v_map : p.k_map);
    constexpr int ARRIVALS = T::SMALL_BLOCKS ? 32 : 1;
    k_full.init(ARRIVALS), v_full.init(ARRIVALS);
    fence_proxy_async();
  }
  if (warp == 0) prefetch_work_list(p);
  if (warp == 1) prefetch_block_table(p);
  pdl_launch_dependents();
  if (!p.list_is_published) pdl_wait();
  const int range_tiles = header_of(p).range_tiles;
  const int first_token = header_of(p).first_token, end_token = header_of(p).end_token;
  find_range(p, range_tiles, shared.range);
  const int end = range_tiles ? shared.range.end : 0;
  KvIterator<T> next;
  next.index = shared.range.sequence - 1, next.kv_tile = range_tiles ? shared.range.begin : 0;
  if (next.kv_tile < end) next.find_sequence(p), next.find_blocks(p);
  pdl_wait();
  if (next.kv_tile < end) {
    WarpAttention<T> attention;
    attention.load_q(p, next);
    load_warp_tile<T, false>(p, next, k_tile, k_full);
    load_warp_tile<T, true>(p, next, v_tile, v_full);
    attention.reset();
    NO_UNROLL for (int phase = 0; next.kv_tile < end; phase ^= 1) {
      const KvIterator<T> at = next;
      next.advance(p, end);
      k_full.wait(phase);
      attention.compute_qk(k_tile);
      if (next.kv_tile < end) load_warp_tile<T, false>(p, next, k_tile, k_full);
      v_full.wait(phase);
      if (at.key < at.sequence.kv_len) {
        if (attention.compute_logits(p, at) && !T::SMALL_BLOCKS) {  // a gather leaves zeros there
          attention.clear_unseen_values(at, v_tile);
          fence_proxy_async();  // the next TMA load must not overtake those stores
          __syncwarp();
        }
        attention.update_softmax();
        attention.accumulate_pv(v_tile);
      }
      if (next.kv_tile < end) load_warp_tile<T, true>(p, next, v_tile, v_full);
      if (next.kv_tile < min(end, at.end_kv_tile)) continue;
      attention.store(partials[warp], at.tokens * T::GROUP);
      if (next.kv_tile < end) attention.load_q(p, next);
      combine_sequence(p, partials, at, range_tiles, p.cta_partials, counters<T>[p.counter_set]);
      attention.reset();
    }
  }
  if (!range_tiles) combine_splits<T>(p);  // the tile kernel took this step
  clear_padding<T>(p, first_token, end_token);
}

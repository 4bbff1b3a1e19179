// How a warp of the decode kernel loads its keys and values with TMA. See common/decode.cuh.
#pragma once

#include "common/decode.cuh"
#include "sm90/tma.cuh"
#include "generated/sm90_decode_params.cuh"

template <class T>
struct TmaLoader {
  Barrier* full;  // of K and of V

  DEVICE TmaLoader(const DecodeParams& p, void* shared) : full((Barrier*)shared) {
    if (lane_id() != 0) return;
    if (threadIdx.x == 0) prefetch_tensor_map(p.k_map), prefetch_tensor_map(p.v_map);
    full[0].init(1), full[1].init(1);
    fence_proxy_async();
  }

  template <bool VALUES>
  DEVICE void start(const DecodeParams& p, const KvIterator<T>& at, u32 tile, bool is_wanted) {
    constexpr int PANELS = VALUES ? T::V_PANELS : T::K_PANELS, BOXES = KvIterator<T>::BOXES;
    if (!is_wanted) return;
    __syncwarp();
    if (!elect_one()) return;
    full[VALUES].arrive_expect_tx(PANELS * T::PANEL_BYTES);
    UNROLL for (int n = 0; n < PANELS * BOXES; ++n) {
      const u32 token = offset_in_block<T>(at.key + n % BOXES * T::BOX_KEYS);
      const int column = n / BOXES * 128 / T::CACHE_BYTES;
      tma_load(tile + n * T::BOX_KEYS * 128, VALUES ? p.v_map : p.k_map, full[VALUES], column,
               token, kv_head_of<T>(p), at.blocks[n % BOXES], true);
    }
  }

  template <bool VALUES>
  DEVICE void wait(int phase) {
    full[VALUES].wait(phase);
  }

  // A box brings keys that no row sees, and a probability of zero would not hide a NaN among them.
  DEVICE void hide_unseen_values(const KvIterator<T>& at, u32 v_tile) {
    if (T::INT8_CACHE) return;
    UNROLL for (int i = 0; i < T::WARP_KEYS / 4; ++i) {
      const int key = at.key + 4 * i + lane_id() / 8;
      if (key < at.sequence.kv_len && (!T::WINDOWED || key >= at.key_begin)) continue;
      UNROLL for (int panel = 0; panel < T::V_PANELS; ++panel) {
        smem_clear_16_bytes(v_tile + panel * T::PANEL_BYTES + (32 * i + lane_id()) * 16);
      }
    }
    fence_proxy_async();  // the next TMA load must not overtake those stores
    __syncwarp();
  }
};

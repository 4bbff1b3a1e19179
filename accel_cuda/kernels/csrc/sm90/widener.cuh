// The producers of an 8-bit cache. One warp loads its KV tiles into a ring of slots, and two widen
// them from there to fp16, which holds them exactly. Keys that stay in fp8 go straight to a stage.
#pragma once

#include "common/eight_bits.cuh"
#include "sm90/producer.cuh"
#include "sm90/q_producer.cuh"

// A slot has a tile of values, and then one of keys.
template <class T>
struct Slot {
  static constexpr int V_PANELS = (T::V_PANELS + 1) / 2, K_PANELS = (T::K_PANELS + 1) / 2;
  static constexpr int V_BYTES = V_PANELS * T::KV_PANEL_BYTES;
  static constexpr int BYTES = V_BYTES + (T::WIDENS_KEYS ? K_PANELS * T::KV_PANEL_BYTES : 0);

  static DEVICE u32 at(const SharedStorage<T>& shared, int stage) {
    return spare_memory(shared) + stage * BYTES;
  }
};

// The block ids of one KV tile, and the loads that use them. A block past the keys gives zeros.
template <class T>
struct TileBlocks {
  static constexpr int BOXES = T::TILE_KEYS / T::BOX_KEYS;
  int key;
  int2 blocks;  // of the lane's box, or if gathered, of its row in each half

  DEVICE TileBlocks(const TileParams& p, const Job& job, int key) : key(key) {
    if constexpr (T::SMALL_BLOCKS) {
      blocks = gathered_blocks<T>(p, job, key);
    } else {
      const int box_key = key + (u32)lane_id() % BOXES * T::BOX_KEYS;
      blocks.x = box_key < job.keys.end ? block_of<T>(p, job.kv_offset, box_key) : -1;
    }
  }

  template <bool VALUES>
  DEVICE void load(const TileParams& p, u32 to, Barrier& full, int kv_head, bool is_decode) const {
    if constexpr (T::SMALL_BLOCKS) {
      const PagedCache& cache = VALUES ? p.v_cache : p.k_cache;
      gather_tile<T, VALUES>(to, cache, lane_source(cache, kv_head), key, blocks, is_decode);
      full.arrive_after_cp_async();
    } else {
      constexpr int PANELS = VALUES ? Slot<T>::V_PANELS : Slot<T>::K_PANELS;
      int ids[BOXES];
      UNROLL for (int box = 0; box < BOXES; ++box) ids[box] = __shfl_sync(FULL_WARP, blocks.x, box);
      if (elect_one()) {
        full.arrive_expect_tx(PANELS * T::KV_PANEL_BYTES);
        UNROLL for (int i = 0; i < BOXES * PANELS; ++i) {
          const int token = offset_in_block<T>(key + i % BOXES * T::BOX_KEYS);
          tma_load(to + i * T::BOX_KEYS * 128, VALUES ? p.v_map : p.k_map, full, i / BOXES * 128,
                   token, kv_head, ids[i % BOXES], is_decode);
        }
      }
      __syncwarp();
    }
  }
};

template <class T>
DEVICE void load_slots(const TileParams& p, SharedStorage<T>& shared) {
  PipelineState<T::JOB_STAGES> jobs;
  PipelineState<T::SLOTS> slot;
  PipelineState<T::KV_STAGES> k;
  for (;; jobs.release(shared.job_pipeline)) {
    jobs.wait_full(shared.job_pipeline);
    const Job job = shared.jobs[jobs.stage];
    if (!warp_uniform(job.tokens)) break;
    const int kv_head = warp_uniform(job.kv_head);
    const bool is_decode = warp_uniform(is_decode_job<T>(job));
    TileBlocks<T> next(p, job, warp_uniform(job.first_key));
    int remaining = warp_uniform(job.kv_tiles);
    for (const int claim_at = min(remaining, T::CLAIM_AHEAD);; --remaining, slot.advance()) {
      if (remaining == claim_at) shared.wants_job.arrive_as_warp();
      if (!remaining) break;
      const TileBlocks<T> tile = next;
      next = TileBlocks<T>(p, job, next_kv_tile(shared, job, tile.key));
      const u32 values = Slot<T>::at(shared, slot.stage);
      Barrier& full = shared.slot_pipeline.full[slot.stage];
      if (!T::WIDENS_KEYS) {
        k.wait_empty(shared.k_pipeline);
        const u32 keys = smem_address(shared.k[k.stage]);
        tile.template load<false>(p, keys, shared.k_pipeline.full[k.stage], kv_head, is_decode);
        k.advance();
      }
      slot.wait_empty(shared.slot_pipeline);
      if (T::WIDENS_KEYS) {
        tile.template load<false>(p, values + Slot<T>::V_BYTES, full, kv_head, is_decode);
      }
      tile.template load<true>(p, values, full, kv_head, is_decode);
    }
  }
  cp_async_wait_all();
}

// Widens 32 rows into a stage, once that is empty. A quarter warp takes one chunk of eight rows,
// which the swizzle spreads over all banks. Each load is issued a few chunks before its turn.
template <class T, int PANELS>
DEVICE void widen_rows(u32 to, u32 from, Barrier& empty, int phase) {
  constexpr int CHUNKS = 4 * PANELS, AHEAD = 3;
  const u32 row = (u32)lane_id() % 8, quarter = (u32)lane_id() / 8;
  from = swizzled(from, 0, row, quarter), to = swizzled(to, 0, row, 2 * quarter);
  auto load = [&](int i) {
    return smem_load_16_bytes((from ^ i / 4 % 2 * 64) + i / 8 * T::KV_PANEL_BYTES + i % 4 * 1024);
  };
  auto widened = [](u32 low, u32 high) {
    return uint4{widen<T, 0, 1>(low), widen<T, 2, 3>(low), widen<T, 0, 1>(high),
                 widen<T, 2, 3>(high)};
  };
  uint4 chunks[AHEAD];
  UNROLL for (int i = 0; i < AHEAD; ++i) chunks[i] = load(i);
  empty.wait(phase);
  UNROLL for (int i = 0; i < CHUNKS; ++i) {
    const uint4 x = chunks[i % AHEAD], first = widened(x.x, x.y), second = widened(x.z, x.w);
    if (i + AHEAD < CHUNKS) chunks[i % AHEAD] = load(i + AHEAD);
    const int offset = i / 4 * T::KV_PANEL_BYTES + i % 4 * 1024;
    smem_store_16_bytes(to + offset, first), smem_store_16_bytes((to ^ 16) + offset, second);
  }
  fence_proxy_async();
}

// A masked key's probability is zero, but zero times NaN is not.
template <class T>
DEVICE void clear_values_outside(KeyRange keys, u32 rows, int first_key) {
  if (first_key >= keys.begin && first_key + 32 <= keys.end) return;
  const int key = first_key + lane_id();
  UNROLL for (int chunk = 0; chunk < 8 * Slot<T>::V_PANELS; ++chunk) {
    if (key >= keys.begin && key < keys.end) break;
    smem_clear_16_bytes(swizzled(rows, T::KV_PANEL_BYTES, lane_id(), chunk));
  }
  fence_proxy_async(), __syncwarp();
}

// Each of two warps takes one half of every KV tile. The second loads the queries too.
template <class T>
DEVICE void widen_slots(const TileParams& p, SharedStorage<T>& shared, int half) {
  const u32 rows = half * 32 * 128;
  PipelineState<T::JOB_STAGES> jobs;
  PipelineState<T::Q_STAGES> q;
  PipelineState<T::SLOTS> slot;
  PipelineState<T::KV_STAGES> kv;
  for (;; jobs.release(shared.job_pipeline), q.advance()) {
    jobs.wait_full(shared.job_pipeline);
    const Job& job = shared.jobs[jobs.stage];
    if (half && !job.tokens) end_jobs(shared, q);
    if (!job.tokens) break;
    if (half) load_q(p, shared, job, q);
    const KeyRange range = job.keys;
    int key = job.first_key;
    NO_UNROLL for (int remaining = job.kv_tiles; remaining; --remaining, kv.advance()) {
      const u32 values = Slot<T>::at(shared, slot.stage) + rows;
      slot.wait_full(shared.slot_pipeline);
      if (T::WIDENS_KEYS) {
        const u32 keys = values + Slot<T>::V_BYTES;
        widen_rows<T, T::K_PANELS>(smem_address(shared.k[kv.stage]) + rows, keys,
                                   shared.k_pipeline.empty[kv.stage], kv.phase ^ 1);
        shared.k_pipeline.full[kv.stage].arrive_as_warp();
      }
      clear_values_outside<T>(range, values, key + 32 * half);
      widen_rows<T, T::V_PANELS>(smem_address(shared.v[kv.stage]) + rows, values,
                                 shared.v_pipeline.empty[kv.stage], kv.phase ^ 1);
      shared.v_pipeline.full[kv.stage].arrive_as_warp();
      slot.release(shared.slot_pipeline);
      key = next_kv_tile(shared, job, key);
    }
  }
}

template <class T>
DEVICE void produce_widened(const TileParams& p, SharedStorage<T>& shared, int warp) {
  if (warp == 1) load_slots(p, shared);
  else widen_slots(p, shared, warp - 2);
}

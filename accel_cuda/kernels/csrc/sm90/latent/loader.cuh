// Fills the stages. Each of the eight value warps has a `Loader` for its own band.
#pragma once

#include "common/paged_kv.cuh"
#include "sm90/latent/jobs.cuh"
#include "sm90/latent/widen.cuh"

// The box is a band: 64 columns, by eight tokens, by all panels.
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

// Walks the round's jobs: each one's queries, then its KV tiles. Lane i finds row i % 8 of the band.
template <class T>
struct Loader {
  static constexpr int QUERIES = -1;

  const LatentParams& p;
  LatentStorage& shared;
  const u32 band;
  int job_index = 0, kv_tile = QUERIES;  // what is loaded next
  int key, block;                        // of the lane's row of it; the block is -1 for no key
  int next_key;                          // an index, read yet another KV tile ahead
  bool must_widen = false;               // the stage that was loaded last

  DEVICE u32 band_of(int stage) const {
    return smem_address(shared.stages[stage]) + band * BAND_BYTES;
  }

  // Rows that are not valid are zeros, as a probability of zero would not hide a NaN.
  template <bool IS_READ_ONCE>
  DEVICE void copy_rows(u32 to, const char* row, bool is_valid) const {
    const u32 valid = __ballot_sync(FULL_WARP, is_valid), chunk = (u32)lane_id() % 8;
    UNROLL for (int half = 0; half < 2; ++half) {
      const u32 r = (u32)lane_id() / 8 + 4 * half;
      const char* from = (const char*)__shfl_sync(FULL_WARP, (u64)row, r) + 16 * chunk;
      UNROLL for (int panel = 0; panel < T::K_PANELS; ++panel) {
        cp_async_line<IS_READ_ONCE>(swizzled(to, 0, r, chunk) + panel * PANEL_BYTES,
                                    from + 128 * panel, valid >> r & 1);
      }
    }
  }

  // Sixteen bytes wait in the first of the two chunks that they will become.
  DEVICE u32 narrow_chunk(u32 to) const {
    return swizzled(to, 0, (u32)lane_id() / 4, (u32)lane_id() % 4 * 2);
  }

  DEVICE void copy_narrow_rows(u32 to, const char* row, bool is_valid) const {
    const u32 r = (u32)lane_id() / 4;
    const char* from = (const char*)__shfl_sync(FULL_WARP, (u64)row, r) + (u32)lane_id() % 4 * 16;
    is_valid = __shfl_sync(FULL_WARP, is_valid, r);
    UNROLL for (int panel = 0; panel < T::K_PANELS; ++panel) {
      cp_async_line<false>(narrow_chunk(to) + panel * PANEL_BYTES, from + 64 * panel, is_valid);
    }
  }

  DEVICE void widen_rows(u32 to) const {
    const u32 first = narrow_chunk(to), second = first ^ 16;
    UNROLL for (int panel = 0; panel < T::K_PANELS; ++panel) {
      const uint4 x = smem_load_16_bytes(first + panel * PANEL_BYTES);
      smem_store_16_bytes(first + panel * PANEL_BYTES, widen_8<T>(x.x, x.y));
      smem_store_16_bytes(second + panel * PANEL_BYTES, widen_8<T>(x.z, x.w));
    }
  }

  DEVICE void load_queries(const Job& job, int stage) const {
    const JobRow<T> row(p, job, 8 * band + (u32)lane_id() % 8);
    const u16* from = p.q;
    if (row.exists) from += row.token(p, job) * p.q_token_stride + row.head * p.q_head_stride;
    copy_rows<false>(band_of(stage), (const char*)from, row.exists);
    shared.full[stage].expect_cp_async();
  }

  DEVICE void load_keys(const Job& job, int stage) const {
    const u32 to = band_of(stage), kv_head = kv_head_of_cta(p);
    const bool is_valid = (u32)block < (u32)p.cache.blocks;
    const bool is_read_once = p.is_read_once && job.combine < 0;
    Barrier& full = shared.full[stage];
    if (T::TOP_K) {
      const u32 bits = __ballot_sync(FULL_WARP, (u32)key < (u32)job.visible_end);
      if (lane_id() == 0) ((u8*)&shared.listed_keys[stage])[band] = bits;
    }
    if (T::USES_TMA && __all_sync(FULL_WARP, is_valid)) {
      if (lane_id() == 0) {
        full.expect_tx(T::K_PANELS * PANEL_BYTES);
        tma_load_band(to, p.map, full, offset_in_block<T>(key), kv_head, block, is_read_once);
      }
      return;
    }
    const char* row = p.cache.data + kv_head * p.cache.head_bytes;
    if (is_valid) row += block * p.cache.block_bytes + offset_in_block<T>(key) * p.cache.token_bytes;
    if (T::NARROW) return copy_narrow_rows(to, row, is_valid);
    if (!T::USES_TMA && is_read_once) copy_rows<true>(to, row, is_valid);
    else copy_rows<false>(to, row, is_valid);
    full.expect_cp_async();
  }

  // The key of the lane's row in a KV tile, or -1. An index may be anything.
  DEVICE int key_of(const Job& job, int tile) const {
    const int column = job.keys.begin + tile * TILE + 8 * band + (u32)lane_id() % 8;
    if (column >= job.keys.end) return -1;
    if (!T::TOP_K || !p.key_indices) return column;
    return p.key_indices[job.queries.first_token * p.indices_stride + column];
  }

  DEVICE void advance(const Job& job) {
    if (++kv_tile == job.kv_tiles) {
      ++job_index, kv_tile = QUERIES;
      return;
    }
    key = T::TOP_K ? next_key : key_of(job, kv_tile);
    block = -1;
    if (T::TOP_K ? (u32)key < (u32)job.visible_end : key >= 0) {
      block = block_of<T>(p, job.kv_offset, key);
    }
    if (T::TOP_K) next_key = key_of(job, kv_tile + 1);
  }

  // Starts the next load, if there is one. An 8-bit tile is widened during the one after it.
  DEVICE void load(int stage) {
    const bool was_narrow = must_widen;
    must_widen = false;
    if (job_index < shared.num_jobs) {
      const Job& job = shared.jobs[job_index];
      if (kv_tile == QUERIES) {
        if (T::TOP_K) next_key = key_of(job, 0);
        load_queries(job, stage);
      } else {
        load_keys(job, stage);
        must_widen = T::NARROW;
      }
      if (!must_widen) shared.full[stage].arrive_as_warp();
      advance(job);
    }
    if (T::NARROW) asm volatile("cp.async.commit_group;" ::: "memory");
    if (T::NARROW && was_narrow) {
      const int previous = stage ? stage - 1 : STAGES - 1;
      asm volatile("cp.async.wait_group 1;" ::: "memory");
      widen_rows(band_of(previous));
      fence_proxy_async();
      shared.full[previous].arrive_as_warp();
    }
  }
};

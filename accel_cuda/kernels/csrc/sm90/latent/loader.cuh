// Fills the stages. Each of the eight value warps has a `Loader` for its own band.
#pragma once

#include "common/paged_kv.cuh"
#include "sm90/latent/jobs.cuh"
#include "sm90/latent/widen.cuh"

// The box is a band: 64 columns, by eight tokens, by all panels.
template <bool TO_PAIR>
DEVICE void tma_load_band(u32 to, const TensorMap& map, Barrier& full, int token, int kv_head,
                          int block, bool is_read_once) {
  constexpr u64 EVICT_NORMAL = 0x1000ull << 48, EVICT_FIRST = 0x12f0ull << 48;
#define TMA_LOAD(MULTICAST, MASK)                                                              \
  asm volatile("cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"   \
               MULTICAST ".L2::cache_hint [%0], [%1, {0, %3, 0, %4, %5}], [%2]" MASK ", %6;"   \
               ::"r"(to), "l"(&map), "r"(full.address()), "r"(token), "r"(kv_head), "r"(block), \
               "l"(is_read_once ? EVICT_FIRST : EVICT_NORMAL), "h"((u16)3)                     \
               : "memory")
  if constexpr (TO_PAIR) TMA_LOAD(".multicast::cluster", ", %7");
  else TMA_LOAD("", "");
#undef TMA_LOAD
}

// The same address in the other CTA of the pair.
DEVICE u32 in_peer(u32 address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(blockIdx.x % 2 ^ 1));
  return address;
}

DEVICE void arrive_in_peer(Barrier& barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(in_peer(barrier.address()))
               : "memory");
}

DEVICE void copy_to_peer(u32 at, int bytes, Barrier& full) {
  asm volatile(
      "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
      ::"r"(in_peer(at)), "r"(at), "r"(bytes), "r"(in_peer(full.address()))
      : "memory");
}

// A branch would make the compiler take the warp's loop counters out of uniform registers.
DEVICE int load_if(bool is_wanted, const int* from, int otherwise) {
  asm volatile("{.reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.b32 %0, [%1];}"
               : "+r"(otherwise)
               : "l"(from), "r"((u32)is_wanted));
  return otherwise;
}

// What a warp is to load into its band. Lane i speaks for row i % 8.
struct Band {
  enum Kind { NOTHING, BOX, ROWS, SHARED_ROWS, NARROW_ROWS } kind;
  u64 source;  // a row's address, or 0 for zeros; for a box, the block and the token in it
  bool is_read_once, is_values;
};

// Walks the round's jobs: each one's queries, then its KV tiles.
template <class T>
struct BandFinder {
  static constexpr int QUERIES = -1;

  const LatentParams& p;
  LatentStorage& shared;
  const u32 band;
  int job_index = 0, kv_tile = QUERIES;  // what comes next
  bool is_values = false;                // if they have stages of their own
  int key, block;                        // of the lane's row of it; the block is -1 for no key
  int next_key;                          // an index, read yet another KV tile ahead

  DEVICE u32 row() const { return 8 * band + threadIdx.x % 8; }

  DEVICE Band queries(const Job& job) const {
    const JobRow<T> at(job, row());
    const u16* from = p.q + at.token(p, job) * p.q_token_stride + at.head * p.q_head_stride;
    return {Band::ROWS, at.exists ? (u64)from : 0};
  }

  // Rows with no key are zeros, as a probability of zero would not hide a NaN.
  DEVICE Band keys(const Job& job, int stage) const {
    const PagedCache& cache = is_values ? p.v_cache : p.k_cache;
    const bool exists = (u32)block < (u32)cache.blocks;
    const u32 token = offset_in_block<T>(key);
    if (T::TOP_K) {
      const u32 bits = __ballot_sync(FULL_WARP, (u32)key < (u32)job.visible_end);
      ((u8*)&shared.listed_keys[stage])[band] = bits;
    }
    if (T::USES_TMA && __all_sync(FULL_WARP, exists)) {
      return {Band::BOX, (u64)block << 32 | token, p.is_read_once && job.combine < 0, is_values};
    }
    const char* from = cache.data + kv_head_of_cta<T>() * cache.head_bytes;
    from += (u32)block * cache.block_bytes + token * cache.token_bytes;
    constexpr bool IS_SHARED = T::PAIRED && !T::USES_TMA;
    return {T::NARROW ? Band::NARROW_ROWS : IS_SHARED ? Band::SHARED_ROWS : Band::ROWS, exists ? (u64)from : 0};
  }

  // The key of the lane's row in a KV tile, or -1. An index may be anything.
  DEVICE int key_of(const Job& job, int tile) const {
    const int column = job.keys.begin + tile * TILE + row();
    const int key = column < job.keys.end ? column : -1;
    if (!T::TOP_K) return key;
    const int* indices = p.key_indices + job.queries.first_token * p.indices_stride;
    return load_if((key >= 0) & (p.key_indices != nullptr), indices + column, key);
  }

  DEVICE Band next(int stage) {
    if (job_index >= warp_uniform(shared.num_jobs)) return {Band::NOTHING};
    const Job& job = shared.jobs[job_index];
    if (T::TOP_K && kv_tile == QUERIES) next_key = key_of(job, 0);
    const Band found = kv_tile == QUERIES ? queries(job) : keys(job, stage);
    if (!T::LATENT && kv_tile != QUERIES && (is_values = !is_values)) return found;
    if (++kv_tile == warp_uniform(job.kv_tiles)) {
      ++job_index, kv_tile = QUERIES;
      return found;
    }
    key = T::TOP_K ? next_key : key_of(job, kv_tile);
    const bool is_seen = T::TOP_K ? (u32)key < (u32)job.visible_end : key >= 0;
    block = load_if(is_seen, p.block_table + job.kv_offset + (u32)key / T::BLOCK_SIZE, -1);
    if (T::TOP_K) next_key = key_of(job, kv_tile + 1);
    return found;
  }
};

template <class T>
struct BandLoader {
  const LatentParams& p;
  LatentStorage& shared;
  const u32 band;
  bool must_widen = false, must_forward = false;  // the stage that was loaded last
  u32 peer_phases = 0;                            // a bit for each stage

  DEVICE bool loads_for_pair() const { return band % 2 == blockIdx.x % 2; }

  DEVICE void forward(int stage) {
    if (!T::PAIRED || T::USES_TMA || !must_forward) return;
    const int previous = stage ? stage - 1 : STAGES - 1;
    cp_async_wait_all();
    fence_proxy_async();
    __syncwarp();
    if (elect_one()) copy_to_peer(band_in(previous), LAST_PANEL, shared.full[previous]);
    must_forward = false;
  }

  DEVICE u32 band_in(int stage) const {
    return smem_address(shared.stages[0]) + stage * STAGE_BYTES + band * BAND_BYTES;
  }

  template <int FIRST_PANEL = 0>
  DEVICE static void copy_row(u32 to, u64 row, u32 offset, int bytes_per_panel) {
    UNROLL for (int panel = FIRST_PANEL; panel < T::K_PANELS; ++panel) {
      const char* from = (const char*)row + offset + panel * bytes_per_panel;
      cp_async_line<false>(to + panel * PANEL_BYTES, from, row);
    }
  }

  // Sixteen narrow numbers wait in the first of the two chunks that they will become.
  DEVICE u32 narrow_chunk(int stage) const {
    return swizzled(band_in(stage), 0, threadIdx.x % 32 / 4, threadIdx.x % 4 * 2);
  }

  DEVICE void widen(int stage) const {
    const u32 first = narrow_chunk(stage), second = first ^ 16;
    UNROLL for (int panel = 0; panel < T::K_PANELS; ++panel) {
      const uint4 x = smem_load_16_bytes(first + panel * PANEL_BYTES);
      smem_store_16_bytes(first + panel * PANEL_BYTES, widen_8<T>(x.x, x.y));
      smem_store_16_bytes(second + panel * PANEL_BYTES, widen_8<T>(x.z, x.w));
    }
  }

  // Narrow rows are widened after the next load has started.
  DEVICE void load(const Band& band, int stage) {
    Barrier& full = shared.full[stage];
    const u32 lane = threadIdx.x % 32;
    forward(stage);
    if (T::PAIRED && band.kind != Band::NOTHING) {
      sync_among<VALUE_WARPS>();  // or a late warp could miss a phase
      if (threadIdx.x == 128) arrive_in_peer(shared.free_in_peer[stage]);
      shared.free_in_peer[stage].wait(peer_phases >> stage & 1);
      peer_phases ^= 1 << stage;
    }
    if (T::USES_TMA && band.kind == Band::BOX) {
      if (lane == 0) {
        full.arrive_expect_tx(T::K_PANELS * PANEL_BYTES);
        if (!T::PAIRED || loads_for_pair()) {
          tma_load_band<T::PAIRED>(band_in(stage), band.is_values ? p.v_map : p.k_map, full, (u32)band.source,
                                   kv_head_of_cta<T>(), band.source >> 32, band.is_read_once);
        }
      }
    } else if (band.kind == Band::ROWS || band.kind == Band::SHARED_ROWS) {
      const bool is_shared = T::PAIRED && !T::USES_TMA && band.kind == Band::SHARED_ROWS;
      const bool is_given = is_shared && !loads_for_pair();
      UNROLL for (int half = 0; half < 2; ++half) {
        const u32 row = lane / 8 + 4 * half, to = swizzled(band_in(stage), 0, row, lane % 8);
        const u64 from = __shfl_sync(FULL_WARP, band.source, row);
        if (is_given) copy_row<VALUE_PANELS>(to, from, lane % 8 * 16, 128);
        else copy_row(to, from, lane % 8 * 16, 128);
      }
      full.expect_cp_async();
      __syncwarp();
      if (lane == 0) full.arrive_expect_tx(is_given ? LAST_PANEL : 0);
      must_forward = is_shared && !is_given;
    }
    if constexpr (T::NARROW) {
      const bool is_narrow = band.kind == Band::NARROW_ROWS;
      if (is_narrow) {
        const u64 row = __shfl_sync(FULL_WARP, band.source, lane / 4);
        copy_row(narrow_chunk(stage), row, lane % 4 * 16, 64);
      }
      asm volatile("cp.async.commit_group;" ::: "memory");
      if (must_widen) {
        const int previous = stage ? stage - 1 : STAGES - 1;
        asm volatile("cp.async.wait_group 1;" ::: "memory");
        widen(previous);
        fence_proxy_async();
        shared.full[previous].arrive_as_warp();
      }
      must_widen = is_narrow;
    }
  }
};

// The two producer warps that load K and V into shared memory.
#pragma once

#include "common/gather.cuh"
#include "common/work_list.cuh"
#include "sm90/kv_tiles.cuh"

// Whether no other job reads the same keys.
template <class T>
DEVICE bool is_decode_job(const Job& job) {
  return job.tokens <= T::DECODE_TOKENS && job.tokens < T::TILE_TOKENS;
}

// A masked key's probability is zero, but zero times NaN is not. So a box of values at the edge of
// the job's keys is loaded row by row, with zeros for the rows outside.
template <class T>
DEVICE void load_edge_box(const TileParams& p, const Job& job, u32 to, int key, int token,
                          int outer) {
  const u32 quarter = (u32)lane_id() / 8, chunk = (u32)lane_id() % 8;  // a quarter warp has a row
  const u32 begin = max(job.keys.begin - key, 0);
  const u32 rows = (u32)outer < (u32)p.v_outer_size ? job.keys.end - key - begin : 0;
  const u16* from = p.v + outer * p.v_outer_stride + (token + (int)quarter) * p.v_token_stride +
                    job.kv_head * p.v_head_stride + chunk * 8;
  to = swizzled(to, 0, quarter, chunk);
  NO_UNROLL for (u32 row = quarter; row < T::BOX_KEYS; row += 4, to = (to + 512) ^ 64) {
    UNROLL for (int panel = 0; panel < T::V_PANELS; ++panel) {
      const int column = 64 * panel;
      const bool has_column =
          column + 64 <= T::VALUE_HEAD_SIZE || column + 8 * chunk < T::VALUE_HEAD_SIZE;
      cp_async_line<false>(to + panel * T::KV_PANEL_BYTES, from + column,
                           has_column && row - begin < rows);
    }
    from += 4 * p.v_token_stride;
  }
}

// Each of the first lanes loads one box of a KV tile. `outer` is its block or its batch index.
template <class T, bool VALUES>
DEVICE void load_kv_boxes(const TileParams& p, SharedStorage<T>& shared) {
  constexpr int PANELS = T::FP8_PV ? 1 : VALUES ? T::V_PANELS : T::K_PANELS;
  constexpr int BOX_BYTES = T::BOX_KEYS * 128;
  Pipeline<T::KV_STAGES>& pipeline = VALUES ? shared.v_pipeline : shared.k_pipeline;
  const TensorMap& map = VALUES ? p.v_map : p.k_map;
  const bool has_box = lane_id() < T::TILE_KEYS / T::BOX_KEYS;
  PipelineState<T::JOB_STAGES> jobs;
  PipelineState<T::KV_STAGES> state;
  for (;; jobs.release(shared.job_pipeline)) {
    jobs.wait_full(shared.job_pipeline);
    const Job& job = shared.jobs[jobs.stage];
    if (!job.tokens) break;
    const int end = job.keys.end, kv_offset = job.kv_offset;
    const bool is_decode = is_decode_job<T>(job);
    auto outer_of = [&](int key) {
      if (!has_box || key >= end) return -1;
      if (T::PAGED) return block_of<T>(p, kv_offset, key);
      return T::DENSE ? kv_offset : 0;
    };
    const int lane_key = lane_id() * T::BOX_KEYS;
    int next_key = job.first_key + lane_key, next_outer = outer_of(next_key);
    int remaining = job.kv_tiles, claim_at = min(remaining, T::CLAIM_AHEAD);
    for (;; --remaining, state.advance()) {
      if (!VALUES && remaining == claim_at) shared.wants_job.arrive_as_warp();
      if (!remaining) break;
      const int key = next_key, outer = next_outer;
      int token = T::PAGED ? offset_in_block<T>(key) : T::DENSE ? key : kv_offset + key;
      if (VALUES && T::FP8_PV) token *= 2;  // a transposed tile has 128 rows of 64 bytes
      next_key = next_kv_tile(shared, job, key - lane_key) + lane_key;
      next_outer = outer_of(next_key);
      u32 tile = smem_address(VALUES ? shared.v[state.stage] : shared.k[state.stage]);
      Barrier& full = pipeline.full[state.stage];
      bool uses_tma = has_box && (VALUES || key < end);
      state.wait_empty(pipeline);
      if (VALUES && !T::DENSE) {
        bool is_edge = has_box && key < end && (key + T::BOX_KEYS > end || key < job.keys.begin);
        uses_tma &= !is_edge;
        for (u32 boxes = __ballot_sync(FULL_WARP, is_edge); boxes; boxes &= boxes - 1) {
          int box = __ffs(boxes) - 1;
          auto of_box = [&](int value) { return __shfl_sync(FULL_WARP, value, box); };
          load_edge_box<T>(p, job, tile + box * BOX_BYTES, of_box(key), of_box(token),
                           of_box(outer));
          full.expect_cp_async();
        }
        __syncwarp();
      }
      int bytes = __popc(__ballot_sync(FULL_WARP, uses_tma)) * PANELS * BOX_BYTES;
      if (lane_id() == 0) full.arrive_expect_tx(bytes);
      __syncwarp();
      if (uses_tma) {
        UNROLL for (int panel = 0; panel < PANELS; ++panel) {
          u32 to = tile + panel * T::KV_PANEL_BYTES + lane_id() * BOX_BYTES;
          const int head = (u32)job.kv_head / T::UNPACKED_GROUP;
          tma_load(to, map, full, panel * 64, token, head, outer, T::PAGED && is_decode);
        }
      }
      __syncwarp();
    }
  }
}

template <class T>
DEVICE int2 gathered_blocks(const TileParams& p, const Job& job, int key) {
  static_assert(T::TILE_KEYS == 64 && T::BOX_KEYS == 1, "two rows for each lane");
  return {lane_block<T, 32>(p, job.kv_offset, key, job.keys.end),
          lane_block<T, 32>(p, job.kv_offset, key + 32, job.keys.end)};
}

// The warp gathers a KV tile in halves. A job starts at its very first key, so only rows past its
// end need zeros.
template <class T, bool VALUES>
DEVICE void gather_tile(u32 to, const PagedCache& cache, const char* source, int key, int2 blocks,
                        bool is_decode) {
  constexpr int SIZE = (VALUES ? T::VALUE_HEAD_SIZE : T::HEAD_SIZE) * T::CACHE_BYTES / 2;
  NO_UNROLL for (int half = 0; half < 2; ++half, key += 32, to += 32 * 128) {
    const int block = half ? blocks.y : blocks.x;
    constexpr int PANEL_BYTES = T::KV_PANEL_BYTES;
    if (is_decode) gather_rows<T, 32, SIZE, true>(to, PANEL_BYTES, cache, source, key, block);
    else gather_rows<T, 32, SIZE, false>(to, PANEL_BYTES, cache, source, key, block);
  }
}

// The block ids are read a tile ahead.
template <class T, bool VALUES>
DEVICE void gather_kv(const TileParams& p, SharedStorage<T>& shared) {
  Pipeline<T::KV_STAGES>& pipeline = VALUES ? shared.v_pipeline : shared.k_pipeline;
  const PagedCache& cache = VALUES ? p.v_cache : p.k_cache;
  PipelineState<T::JOB_STAGES> jobs;
  PipelineState<T::KV_STAGES> state;
  for (;; jobs.release(shared.job_pipeline)) {
    jobs.wait_full(shared.job_pipeline);
    const Job& job = shared.jobs[jobs.stage];
    if (!job.tokens) break;
    const char* source = lane_source(cache, job.kv_head);
    const bool is_decode = is_decode_job<T>(job);
    int next_key = job.first_key, remaining = job.kv_tiles;
    int2 next = gathered_blocks<T>(p, job, next_key);
    for (const int claim_at = min(remaining, T::CLAIM_AHEAD);; --remaining, state.advance()) {
      if (!VALUES && remaining == claim_at) shared.wants_job.arrive_as_warp();
      if (!remaining) break;
      const int2 blocks = next;
      int key = next_key;
      next_key = next_kv_tile(shared, job, key), next = gathered_blocks<T>(p, job, next_key);
      u32 to = smem_address(VALUES ? shared.v[state.stage] : shared.k[state.stage]);
      state.wait_empty(pipeline);
      gather_tile<T, VALUES>(to, cache, source, key, blocks, is_decode);
      pipeline.full[state.stage].arrive_after_cp_async();
    }
  }
}

template <class T, bool VALUES>
DEVICE void produce_kv(const TileParams& p, SharedStorage<T>& shared) {
  if constexpr (T::SMALL_BLOCKS) gather_kv<T, VALUES>(p, shared);
  else load_kv_boxes<T, VALUES>(p, shared);
  cp_async_wait_all();
}

// The three producer warps, which load Q, K and V into shared memory.
#pragma once

#include "common/gather.cuh"
#include "common/work_list.cuh"
#include "sm90/kv_tiles.cuh"

// TMA loads the boxes that fit the tile, and cp.async the other rows. Rows past the job's own
// may hold anything, as they reach no output.
template <class T>
DEVICE void load_q(const TileParams& p, SharedStorage<T>& shared, const Job& job,
                   PipelineState<T::Q_STAGES> state) {
  constexpr int GROUP = T::GROUP, BOX_TOKENS = T::BOX_TOKENS, BOX_ROWS = BOX_TOKENS * GROUP;
  u32 lane = lane_id();
  // Or what follows from it would be kept in registers that a widener needs.
  if (T::QUANTIZED) asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  const bool gathers = T::PAGED && job.first_token < 0;
  const u32 tile = smem_address(shared.q[state.stage]), tokens = job.kv_tiles ? job.tokens : 0;
  const u32 rows = tokens * GROUP;
  const u32 boxes =
      gathers ? 0 : min((tokens + BOX_TOKENS - 1) / BOX_TOKENS, T::TILE_ROWS / BOX_ROWS);
  const int outer = T::DENSE ? job.kv_offset : 0, first = job.first_token - outer * p.queries;
  Barrier& full = shared.q_pipeline.full[state.stage];
  if (T::Q_STAGES == 1 && lane < boxes) {
    UNROLL for (int panel = 0; panel < T::K_PANELS; ++panel) {
      tma_prefetch(p.q_map, panel * 64, job.kv_head * GROUP, first + lane * BOX_TOKENS, outer);
    }
  }
  state.wait_empty(shared.q_pipeline);
  fence_proxy_async();  // the epilogue wrote to this tile
  if (lane < boxes) {
    full.expect_tx(T::K_PANELS * BOX_ROWS * 128);
    UNROLL for (int panel = 0; panel < T::K_PANELS; ++panel) {
      u32 to = tile + panel * T::Q_PANEL_BYTES + lane * BOX_ROWS * 128;
      tma_load(to, p.q_map, full, panel * 64, job.kv_head * GROUP, first + lane * BOX_TOKENS,
               outer);
    }
  }
  const u16* q = p.q + outer * p.q_outer_stride + job.kv_head * GROUP * p.q_head_stride;
  int row_tokens[T::TILE_ROWS / 32];  // read together, as memory is slow while keys stream in
  UNROLL for (int i = 0; i < T::TILE_ROWS / 32; ++i) {
    int token = min(32 * i + lane, job.tokens * GROUP - 1) / GROUP;
    row_tokens[i] =
        gathers ? min(combines_of(p)[job.combine + token].token, p.num_tokens - 1) : first + token;
  }
  UNROLL for (u32 base = 0; base < T::TILE_ROWS; base += 32) {
    if (base + 32 <= boxes * BOX_ROWS || base >= rows || boxes * BOX_ROWS >= rows) continue;
    u32 lane_row = min(base + lane, rows - 1);
    int token = row_tokens[base / 32];
    u64 lane_from = (u64)(q + token * p.q_token_stride + lane_row % GROUP * p.q_head_stride);
    NO_UNROLL for (u32 i = 0; i < min(rows - base, 32); i += 4) {
      const u16* from = (const u16*)__shfl_sync(FULL_WARP, lane_from, i + lane / 8);
      u32 row = base + i + lane / 8;
      UNROLL for (int panel = 0; panel < T::K_PANELS; ++panel) {
        u32 chunk = panel * 8 + lane % 8, to = swizzled(tile, T::Q_PANEL_BYTES, row, chunk);
        bool is_valid = chunk * 8 < T::HEAD_SIZE;
        if (row < rows && row >= boxes * BOX_ROWS) {
          cp_async(to, from + is_valid * chunk * 8, is_valid);
        }
      }
    }
  }
  if (boxes * BOX_ROWS < rows) cp_async_wait_all(), fence_proxy_async();
  full.arrive_as_warp();
}

template <class T>
DEVICE void produce_q(const TileParams& p, SharedStorage<T>& shared) {
  PipelineState<T::JOB_STAGES> jobs;
  PipelineState<T::Q_STAGES> state;
  for (;; jobs.release(shared.job_pipeline), state.advance()) {
    jobs.wait_full(shared.job_pipeline);
    const Job& job = shared.jobs[jobs.stage];
    if (!job.tokens) break;
    load_q(p, shared, job, state);
  }
}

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

// The producer warp that fills the Q tiles, and that stores the output which replaces the queries.
#pragma once

#include "sm90/params.cuh"
#include "sm90/traits.cuh"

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
  full.arrive();
}

// The consumers wait for a Q tile, and not for the job itself. So their end needs one too.
template <class T>
DEVICE void end_jobs(SharedStorage<T>& shared, PipelineState<T::Q_STAGES> state) {
  state.wait_empty(shared.q_pipeline);
  shared.q_pipeline.full[state.stage].arrive();
}

template <class T>
DEVICE void store_staged(const TileParams& p, const Job& job, u32 tile) {
  const u32 lane = lane_id();
  if (lane >= job.stored_boxes) return;
  const int outer = T::DENSE ? job.kv_offset : 0, first = job.first_token - outer * p.queries;
  fence_proxy_async();
  UNROLL for (int panel = 0; panel < T::V_PANELS; ++panel) {
    const u32 from = tile + panel * T::Q_PANEL_BYTES + lane * T::BOX_TOKENS * T::GROUP * 128;
    tma_store(from, p.out_map, panel * 64, job.kv_head * T::GROUP, first + lane * T::BOX_TOKENS,
              outer);
  }
  tma_store_wait();
}

template <class T>
DEVICE void produce_q(const TileParams& p, SharedStorage<T>& shared) {
  PipelineState<T::JOB_STAGES> jobs, oldest_job;
  PipelineState<T::Q_STAGES> state, oldest;
  int running = 0;  // jobs whose queries are loaded, and whose output this warp may yet store
  for (bool has_ended = false; !has_ended || running;) {
    if (running == (T::PRODUCER_STORES ? T::Q_STAGES : 1) || has_ended) {
      const Job& finishing = shared.jobs[oldest_job.stage];
      if (T::PRODUCER_STORES && finishing.stored_boxes) {
        shared.q_pipeline.empty[oldest.stage].wait(oldest.phase);
        store_staged<T>(p, finishing, smem_address(shared.q[oldest.stage]));
        __syncwarp();  // no lane may refill the tile while another's store reads it
      }
      oldest_job.release(shared.job_pipeline), oldest.advance(), --running;
      continue;
    }
    jobs.wait_full(shared.job_pipeline);
    const Job& job = shared.jobs[jobs.stage];
    has_ended = !job.tokens;
    if (has_ended) end_jobs(shared, state);
    else load_q(p, shared, job, state), ++running;
    jobs.advance(), state.advance();
  }
}

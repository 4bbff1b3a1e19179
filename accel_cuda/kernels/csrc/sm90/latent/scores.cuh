// The score warpgroup. It keeps a job's queries in registers, and turns each KV tile into
// probabilities while the value warpgroups multiply the tile before.
#pragma once

#include "common/score_mod.cuh"
#include "common/softmax.cuh"
#include "sm90/epilogue.cuh"
#include "sm90/latent/jobs.cuh"
#include "sm90/latent/widen.cuh"
#include "sm90/latent/wgmma.cuh"

template <class T>
struct ScoreWarps {
  static constexpr bool HAS_ROTARY = T::HEAD_SIZE > VALUE_SIZE;
  static constexpr int MMAS = VALUE_SIZE / 16;
  using Queries = uint4[MMAS];
  using Scores = float[TILE / 2];

  const LatentParams& p;
  LatentStorage& shared;
  PipelineState<STAGES> state;

  DEVICE static u32 thread_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }
  DEVICE static u32 matrix_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 16; }
  DEVICE u32 stage_address() const { return smem_address(shared.stages[state.stage]); }

  DEVICE void wait_full() {
    shared.full[state.stage].wait(state.phase);
    fence_proxy_async();  // `cp_async` may have written the stage
  }

  // The rotary columns do not fit the registers, and go to a panel of their own.
  DEVICE void take_queries(Queries& queries) {
    wait_full();
    const u32 stage = stage_address(), row = matrix_row(), half = lane_id() / 16;
    if (HAS_ROTARY) {
      UNROLL for (int i = 0; i < 4; ++i) {
        const uint4 x = smem_load_16_bytes(in_stage(stage, row, 2 * i + half) + LAST_PANEL);
        smem_store_16_bytes(swizzled(smem_address(shared.rotary_queries), 0, row, 2 * i + half), x);
      }
      fence_proxy_async();
    }
    UNROLL for (int i = 0; i < MMAS; ++i) {
      queries[i] = ldmatrix<false>(in_stage(stage, row, i % 4 * 2 + half) + i / 4 * PANEL_BYTES);
    }
    sync_among<SCORE_WARPS>();
    shared.scored[state.stage].arrive_as_warp();
    state.advance();
  }

  // The previous tile's P V is let go near the end, so that it runs during this tile's softmax.
  DEVICE void multiply(Scores& scores, const Queries& queries, bool holds_previous) {
    const u32 keys = stage_address();
    wgmma_fence();
    UNROLL for (int i = 0; i < 4 * HAS_ROTARY; ++i) {
      const u64 a = smem_descriptor(smem_address(shared.rotary_queries), 32 * i);
      const u64 b = band_descriptor(keys, LAST_PANEL + 32 * i);
      if (i == 0) wgmma_ss<T, false>(scores, a, b);
      else wgmma_ss<T, true>(scores, a, b);
    }
    UNROLL for (int i = 0; i < MMAS; ++i) {
      const u64 b = band_descriptor(keys, i / 4 * PANEL_BYTES + i % 4 * 32);
      if (i == 0 && !HAS_ROTARY) wgmma_scores<T, false>(scores, queries[i], b);
      else wgmma_scores<T, true>(scores, queries[i], b);
      if (i == T::RELEASE_AT) {
        Barrier& previous = shared.scored[state.stage ? state.stage - 1 : STAGES - 1];
        asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0;"
                     "@p mbarrier.arrive.shared::cta.b64 _, [%0];}" ::"r"(previous.address()),
                     "r"((u32)(holds_previous && lane_id() == 0))
                     : "memory");
      }
    }
    wgmma_commit();
    wgmma_wait();
    fence_operand(scores);
  }

  DEVICE void mask(Scores& scores, const Job& job, int key) const {
    if (T::TOP_K) {
      const u64 seen = shared.listed_keys[state.stage];
      if (seen == ~0ull) return;
      const u64 bits = seen >> first_column();
      UNROLL for (int i = 0; i < TILE / 2; ++i) {
        if (!(bits >> column_of(i) & 1)) scores[i] = -INF;
      }
    } else if (!covers<T>(visible_keys<T>(p, job.keys, job.queries, 0), key, TILE)) {
      UNROLL for (int r = 0; r < 2; ++r) {
        const int query = JobRow<T>(p, job, thread_row() + 8 * r).query;
        const int end = visible_keys<T>(p, job.keys, job.queries, query).end - key - first_column();
        UNROLL for (int i = 0; i < TILE / 2; ++i) {
          if (row_of(i) == r && column_of(i) >= end) scores[i] = -INF;
        }
      }
    }
  }

  // Leaves the probabilities in the stage, with the factors for the output so far.
  DEVICE void update(OnlineSoftmax<T>& softmax, Scores& scores) {
    float factor[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      float largest[2] = {scores[2 * r], scores[2 * r + 1]};
      UNROLL for (int i = 4; i < TILE / 2; ++i) {
        if (row_of(i) == r) largest[i % 2] = fmaxf(largest[i % 2], scores[i]);
      }
      factor[r] = softmax.raise_max(r, row_reduce_max(fmaxf(largest[0], largest[1])));
      softmax.row_sum[r] *= factor[r];
    }
    shared.factors[state.stage][threadIdx.x / 4] = {factor[0], factor[1]};
    if (HAS_ROTARY) sync_among<SCORE_WARPS>();  // no warp still multiplies the last panel
    const u32 to = in_stage(stage_address(), matrix_row(), lane_id() / 16) + LAST_PANEL;
    UNROLL for (int i = 0; i < 4; ++i) {
      auto pair = [&](int j) {
        const int r = j % 2;
        const float low = softmax.probability(r, scores[8 * i + 2 * j]);
        const float high = softmax.probability(r, scores[8 * i + 2 * j + 1]);
        softmax.row_sum[r] += low + high;
        return pack<T>(low, high);
      };
      const u32 pairs[] = {pair(0), pair(1), pair(2), pair(3)};
      stmatrix(to ^ 32 * i, pairs[0], pairs[1], pairs[2], pairs[3]);
    }
    fence_proxy_async();
    __syncwarp();
  }

  // Hands over the last tile with the rows' scales, and writes what is not the output itself.
  DEVICE void finish(OnlineSoftmax<T>& softmax, const Job& job, float2* scales) {
    float scale[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      softmax.reduce_sum(r);
      const JobRow<T> row(p, job, thread_row() + 8 * r);
      if (job.split < 0) softmax.finalize(r, sink_of<T>(p, row.head));
      scale[r] = job.split < 0 ? softmax.final_scale(r) : divide_or_zero(1.f, softmax.row_sum[r]);
      if (T::NARROW) scale[r] *= key_scale_of(p, kv_head_of_cta(p));
    }
    scales[threadIdx.x / 4] = {scale[0], scale[1]};
    shared.scored[state.stage].arrive_as_warp();
    state.advance();
    UNROLL for (int r = 0; r < 2; ++r) {
      const JobRow<T> row(p, job, thread_row() + 8 * r);
      if (!row.exists || lane_id() % 4) continue;
      const i64 at = row.destination(p, job);
      if (job.split >= 0) p.partial_stats[at] = {softmax.row_max[r], softmax.row_sum[r]};
      else if (p.lse) p.lse[at] = softmax.final_lse(r);
    }
  }

  DEVICE void attend(const Job& job, float2* scales) {
    Queries queries;
    OnlineSoftmax<T> softmax;
    const float scale = T::NARROW ? p.scale * key_scale_of(p, kv_head_of_cta(p)) : p.scale;
    take_queries(queries);
    bool holds_previous = false;
    NO_UNROLL for (int key = job.keys.begin;;) {
      Scores scores;
      wait_full();
      multiply(scores, queries, holds_previous);
      UNROLL for (float& score : scores) score = __fmul_rn(score, scale);
      mask(scores, job, key);
      update(softmax, scores);
      if ((key += TILE) >= job.keys.end) break;
      Barrier& scored = shared.scored[state.stage];
      state.advance();
      holds_previous = T::RELEASE_AT >= 0 && is_complete(shared.full[state.stage], state.phase);
      if (!holds_previous && lane_id() == 0) scored.arrive();
    }
    finish(softmax, job, scales);
  }

  DEVICE static bool is_complete(Barrier& barrier, int phase) {
    u32 is_done;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
                 "selp.u32 %0, 1, 0, p;}"
                 : "=r"(is_done)
                 : "r"(barrier.address()), "r"(phase)
                 : "memory");
    return is_done;
  }

  DEVICE void run() {
    NO_UNROLL for (int round = 0;; ++round) {
      if (threadIdx.x < 32) find_jobs<T>(p, shared, round);
      sync_among<WHOLE_CTA>();
      NO_UNROLL for (int i = 0; i < shared.num_jobs; ++i) {
        attend(shared.jobs[i], shared.scales[i % 2]);
      }
      if (shared.is_last_round) return;
      sync_among<WHOLE_CTA>();
    }
  }
};

// The score warpgroup. It keeps a job's queries in registers, and turns each KV tile into
// probabilities while the value warpgroups multiply the tile before.
#pragma once

#include "common/score_mod.cuh"
#include "common/softmax.cuh"
#include "sm90/latent/jobs.cuh"
#include "sm90/latent/widen.cuh"
#include "sm90/latent/wgmma.cuh"

DEVICE void stmatrix(u32 to, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(a),
               "r"(b), "r"(c), "r"(d)
               : "memory");
}

template <class T>
struct ScoreWarps {
  static constexpr bool HAS_ROTARY = T::HEAD_SIZE > VALUE_SIZE;
  static constexpr int MMAS = VALUE_SIZE / 16 - 1;  // whose queries are in registers
  using Queries = uint4[MMAS];
  using Scores = float[TILE / 2];

  const LatentParams& p;
  LatentStorage& shared;
  PipelineState<STAGES> state;
  PipelineState<HANDOVERS> handover;

  DEVICE static u32 thread_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }
  DEVICE static u32 matrix_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 16; }
  DEVICE u32 stage_address() const { 
    return smem_address(shared.stages[0]) + state.stage * STAGE_BYTES;
  }

  DEVICE void wait_full() {
    shared.full[state.stage].wait(state.phase);
    fence_proxy_async();  // `cp_async` may have written the stage
  }

  DEVICE void give_factors(const float (&factors)[2]) {
    handover.wait_empty(shared.handover);
    shared.factors[handover.stage][threadIdx.x / 4] = {factors[0], factors[1]};
  }

  // It has no branch, so that it may stand among WGMMAs.
  DEVICE void hand_over_if(bool is_due) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0];}"
                 ::"r"(shared.handover.full[handover.stage].address()),
                 "r"((u32)(is_due && lane_id() == 0))
                 : "memory");
    handover.phase ^= handover.stage & is_due, handover.stage ^= is_due;
  }

  // For a stage that the value warps only refill.
  DEVICE void release_stage() {
    handover.wait_empty(shared.handover);
    hand_over_if(true);
    state.advance();
  }

  DEVICE void take_queries(Queries& queries) {
    wait_full();
    const u32 stage = stage_address(), row = matrix_row(), half = lane_id() / 16;
    auto chunk = [&](int i) { return in_stage(stage, row, i % 4 * 2 + half) + i / 4 * PANEL_BYTES; };
    smem_store_16_bytes(in_strip(smem_address(shared.last_queries), row, half),
                        smem_load_16_bytes(chunk(MMAS)));
    UNROLL for (int i = 0; i < 4 * HAS_ROTARY; ++i) {
      smem_store_16_bytes(swizzled(smem_address(shared.rotary_queries), 0, row, 2 * i + half),
                          smem_load_16_bytes(chunk(MMAS + 1 + i)));
    }
    fence_proxy_async();
    UNROLL for (int i = 0; i < MMAS; ++i) queries[i] = ldmatrix<false>(chunk(i));
    sync_among<SCORE_WARPS>();
    release_stage();
  }

  // The previous tile is handed over near the end, so that its P V runs during this one's softmax.
  DEVICE void multiply(Scores& scores, const Queries& queries, bool holds_previous) {
    const u32 stage = wgmma_address(shared.stages[0]) + state.stage * STAGE_BYTES;
    auto keys = [&](int i) { return band_descriptor(stage, i / 4 * PANEL_BYTES + i % 4 * 32); };
    wgmma_fence();
    wgmma_ss<T, false>(scores, strip_descriptor(wgmma_address(shared.last_queries)), keys(MMAS));
    UNROLL for (int i = 0; i < 4 * HAS_ROTARY; ++i) {
      const u64 rotary = smem_descriptor(wgmma_address(shared.rotary_queries), 32 * i);
      wgmma_ss<T, true>(scores, rotary, keys(MMAS + 1 + i));
    }
    UNROLL for (int i = 0; i < MMAS; ++i) {
      wgmma_scores<T>(scores, queries[i], keys(i));
      if (i == T::RELEASE_AT) hand_over_if(holds_previous);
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
        const int query = JobRow<T>(job, thread_row() + 8 * r).query;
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
    give_factors(factor);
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

  // Hands over the factors that normalize the rows, and writes what is not the output itself.
  DEVICE void finish(OnlineSoftmax<T>& softmax, const Job& job) {
    float scale[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      softmax.reduce_sum(r);
      const JobRow<T> row(job, thread_row() + 8 * r);
      if (job.split < 0) softmax.finalize(r, sink_of<T>(p, row.head));
      scale[r] = job.split < 0 ? softmax.final_scale(r) : divide_or_zero(1.f, softmax.row_sum[r]);
      if (T::NARROW) scale[r] *= (T::LATENT ? key_scale_of : value_scale_of)(p, kv_head_of_cta<T>());
    }
    give_factors(scale);
    __syncwarp();
    hand_over_if(true);
    UNROLL for (int r = 0; r < 2; ++r) {
      const JobRow<T> row(job, thread_row() + 8 * r);
      if (!row.exists || lane_id() % 4) continue;
      const i64 at = row.destination(p, job);
      if (job.split >= 0) p.partial_stats[at] = {softmax.row_max[r], softmax.row_sum[r]};
      else if (p.lse) p.lse[at] = softmax.final_lse(r);
    }
  }

  DEVICE void attend(const Job& job) {
    Queries queries;
    OnlineSoftmax<T> softmax;
    const float key_scale = T::NARROW ? key_scale_of(p, kv_head_of_cta<T>()) : 1.f;
    take_queries(queries);
    bool holds_previous = false;
    int key = warp_uniform(job.keys.begin);
    const int end = warp_uniform(job.keys.end);
    NO_UNROLL for (bool has_next = true; has_next;) {
      Scores scores;
      wait_full();
      multiply(scores, queries, holds_previous);
      // Rounded here, a huge logit equals its own maximum exactly.
      UNROLL for (float& x : scores) {
        x = T::SOFTCAP ? __fmul_rn(score_mod<T>(p, x * key_scale, 0.f, 0.f), p.scale)
                       : __fmul_rn(x, p.scale * key_scale);
      }
      mask(scores, job, key);
      if (!T::LATENT) release_stage(), wait_full();  // the values are in the next
      update(softmax, scores);
      state.advance();
      has_next = (key += TILE) < end;
      holds_previous = T::LATENT && T::RELEASE_AT >= 0 && has_next && is_complete(shared.full[state.stage], state.phase);
      hand_over_if(!holds_previous);
    }
    finish(softmax, job);
  }

  DEVICE static bool is_complete(Barrier& barrier, int phase) {
    u32 is_done;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
                 "selp.u32 %0, 1, 0, p;}"
                 : "=r"(is_done)
                 : "r"(barrier.address()), "r"(phase)
                 : "memory");
    return __all_sync(FULL_WARP, is_done);
  }

  DEVICE void run() {
    NO_UNROLL for (int round = 0;; ++round) {
      if (warp_uniform(threadIdx.x / 32) == 0) JobFinder<T>(p).list(shared, round);
      sync_among<WHOLE_CTA>();
      NO_UNROLL for (int i = 0; i < warp_uniform(shared.num_jobs); ++i) attend(shared.jobs[i]);
      if (warp_uniform(shared.is_last_round)) return;
      sync_among<WHOLE_CTA>();
    }
  }
};

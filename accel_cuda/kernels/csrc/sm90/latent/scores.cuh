// The score warpgroup. It keeps a job's queries in registers, and turns each KV tile into
// probabilities while the value warpgroups multiply the tile before.
#pragma once

#include "common/score_mod.cuh"
#include "common/softmax.cuh"
#include "sm90/latent/jobs.cuh"
#include "sm90/latent/wgmma.cuh"

template <class T>
struct ScoreWarps {
  // Each takes 16 columns. A WGMMA cannot use the first 24 registers, which leaves room for 31.
  static constexpr int REGISTER_MMAS = 31, ROTARY_MMAS = (T::HEAD_SIZE - VALUE_SIZE) / 16;
  static constexpr int HANDOVER_AT = REGISTER_MMAS - 4;
  using Queries = uint4[REGISTER_MMAS];
  using Scores = float[TILE / 2];

  const LatentParams& p;
  LatentStorage& shared;
  PipelineState<STAGES> state;
  PipelineState<HANDOVERS> handover;

  DEVICE static u32 thread_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4; }
  DEVICE static u32 matrix_row() { return threadIdx.x / 32 * 16 + threadIdx.x % 16; }

  DEVICE bool is_full() {
    return __all_sync(FULL_WARP, shared.full[state.stage].is_complete(state.phase));
  }

  DEVICE void wait_full() {
    shared.full[state.stage].wait(state.phase);
    fence_proxy_async();  // `cp_async` may have written the stage
  }

  DEVICE void give_factors(const float (&factors)[2]) {
    shared.factors[handover.stage][threadIdx.x / 4] = {factors[0], factors[1]};
  }

  DEVICE void hand_over_if(bool is_due) {
    static_assert(HANDOVERS == 2);
    arrive_if(is_due, shared.handover.full[handover.stage]);
    handover.phase ^= handover.stage & is_due, handover.stage ^= is_due;
  }

  DEVICE void hand_over() { hand_over_if(true); }

  DEVICE void take_queries(Queries& queries) {
    shared.full[state.stage].wait(state.phase);
    const u32 stage = shared.stage_address(state.stage), row = matrix_row(), half = lane_id() / 16;
    auto chunk = [&](int i) {
      return in_stage(stage, row, i % 4 * 2 + half) + i / 4 * PANEL_BYTES;
    };
    smem_store(in_strip(smem_address(shared.last_queries), row, half),
               smem_load_16_bytes(chunk(REGISTER_MMAS)));
    UNROLL for (int i = 0; i < ROTARY_MMAS; ++i) {
      smem_store(swizzled(smem_address(shared.rotary_queries), 0, row, 2 * i + half),
                 smem_load_16_bytes(chunk(REGISTER_MMAS + 1 + i)));
    }
    UNROLL for (int i = 0; i < REGISTER_MMAS; ++i) queries[i] = ldmatrix<false>(chunk(i));
    fence_proxy_async();
    sync_among<SCORE_WARPS>();
    handover.wait_empty(shared.handover);
    hand_over(), state.advance();
  }

  // The previous tile is handed over near the end, so that its P V runs during this one's softmax.
  DEVICE void start_product(Scores& scores, const Queries& queries, bool holds_previous) {
    const u32 stage = shared.stage_address(state.stage);
    auto keys = [&](int i) { return band_descriptor(stage, i / 4 * PANEL_BYTES + i % 4 * 32); };
    wgmma_fence();
    const u64 last = strip_descriptor(smem_address(shared.last_queries));
    wgmma_ss<T, false>(scores, last, keys(REGISTER_MMAS));
    UNROLL for (int i = 0; i < ROTARY_MMAS; ++i) {
      const u64 rotary = smem_descriptor(smem_address(shared.rotary_queries), 32 * i);
      wgmma_ss<T, true>(scores, rotary, keys(REGISTER_MMAS + 1 + i));
    }
    wgmma_commit();
    UNROLL for (int i = 0; i < REGISTER_MMAS; ++i) {
      wgmma_scores<T>(scores, queries[i], keys(i));
      if (i == HANDOVER_AT) hand_over_if(holds_previous);
    }
    wgmma_commit();
    if (ROTARY_MMAS) {  // probabilities will take the place of those columns
      wgmma_wait_but_last();
      sync_among<SCORE_WARPS>();
    }
  }

  DEVICE static void hide_unlisted(Scores& scores, u64 seen) {
    seen >>= first_column();
    asm("" : "+l"(seen));  // or each column's bit would be shifted instead, and keep a register
    UNROLL for (int i = 0; i < TILE / 2; ++i) {
      if (!(seen >> column_of(i) & 1)) scores[i] = -INF;
    }
  }

  DEVICE void hide_past_end(Scores& scores, const Job& job, int key) const {
    UNROLL for (int r = 0; r < 2; ++r) {
      const int query = JobRow<T>(job, thread_row() + 8 * r).query;
      const int end = visible_keys<T>(p, job.keys, job.queries, query).end - key - first_column();
      UNROLL for (int i = 0; i < TILE / 2; ++i) {
        if (row_of(i) == r && column_of(i) >= end) scores[i] = -INF;
      }
    }
  }

  // Leaves the probabilities in the stage, and the factors for the output so far.
  DEVICE void update(OnlineSoftmax<T>& softmax, const Scores& logits) {
    float largest[2], factors[2] = {1.f, 1.f};
    UNROLL for (int r = 0; r < 2; ++r) {
      float halves[2] = {logits[2 * r], logits[2 * r + 1]};
      UNROLL for (int i = 4; i < TILE / 2; ++i) {
        if (row_of(i) == r) halves[i % 2] = fmaxf(halves[i % 2], logits[i]);
      }
      largest[r] = fmaxf(halves[0], halves[1]);
    }
    if (softmax.must_raise(largest)) {
      UNROLL for (int r = 0; r < 2; ++r) {
        factors[r] = softmax.raise_max(r, row_reduce_max(largest[r]));
        softmax.row_sum[r] *= factors[r];
      }
    }
    give_factors(factors);
    const u32 to = in_stage(shared.stage_address(state.stage), matrix_row(), lane_id() / 16);
    UNROLL for (int i = 0; i < TILE / 16; ++i) {
      auto pair = [&](int j) {
        const float low = softmax.probability(j % 2, logits[8 * i + 2 * j]);
        const float high = softmax.probability(j % 2, logits[8 * i + 2 * j + 1]);
        softmax.row_sum[j % 2] += low + high;
        return pack<T>(low, high);
      };
      smem_store_fragment((to ^ 32 * i) + LAST_PANEL, {pair(0), pair(1), pair(2), pair(3)});
    }
  }

  // Hands over the factors that normalize the rows, and writes what is not the output itself.
  DEVICE void finish(OnlineSoftmax<T>& softmax, const Job& job) {
    float scales[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      softmax.reduce_sum(r);
      const JobRow<T> row(job, thread_row() + 8 * r);
      if (job.split < 0) softmax.finalize(r, sink_of<T>(p, row.head));
      scales[r] = job.split < 0 ? softmax.final_scale(r) : divide_or_zero(1.f, softmax.row_sum[r]);
      const int kv_head = kv_head_of_cta<T>();
      if (T::NARROW) scales[r] *= T::LATENT ? key_scale_of(p, kv_head) : value_scale_of(p, kv_head);
    }
    handover.wait_empty(shared.handover);
    give_factors(scales), hand_over();
    UNROLL for (int r = 0; r < 2; ++r) {
      const JobRow<T> row(job, thread_row() + 8 * r);
      if (!row.exists || lane_id() % 4) continue;
      const i64 at = row.destination(p, job);
      if (job.split >= 0) p.partial_stats[at] = {softmax.row_max[r], softmax.row_sum[r]};
      else if (p.lse) p.lse[at] = softmax.final_lse(r);
    }
  }

  // Shared memory answers slowly during P V. So what can be, is asked of it during Q K^T.
  DEVICE void attend(const Job& job) {
    Queries queries;
    OnlineSoftmax<T> softmax;
    const float key_scale = T::NARROW ? key_scale_of(p, kv_head_of_cta<T>()) : 1.f;
    const int end = warp_uniform(job.keys.end);
    const int unmasked_end = warp_uniform(visible_keys<T>(p, job.keys, job.queries, 0).end);
    take_queries(queries);
    bool holds_previous = false;
    NO_UNROLL for (int key = warp_uniform(job.keys.begin);;) {
      Scores scores;
      if (!holds_previous) wait_full();
      start_product(scores, queries, holds_previous);
      const u64 seen = T::TOP_K ? *(volatile u64*)&shared.seen_keys[state.stage] : 0;
      handover.wait_empty(shared.handover);
      wgmma_wait();
      fence_operand(scores);
      // Rounded here, even a huge logit is exactly its row's maximum.
      UNROLL for (float& x : scores) {
        x = T::SOFTCAP ? __fmul_rn(accurate_tanh(x * (key_scale * p.softcap_scale)), p.scale)
                       : __fmul_rn(x, p.scale * key_scale);
      }
      if (T::TOP_K && __any_sync(FULL_WARP, ~seen != 0)) hide_unlisted(scores, seen);
      if (!T::TOP_K && key + TILE > unmasked_end) hide_past_end(scores, job, key);
      if (!T::LATENT) {  // the values are in the next stage
        hand_over(), state.advance();
        shared.full[state.stage].wait(state.phase), handover.wait_empty(shared.handover);
      }
      update(softmax, scores);
      state.advance();
      const bool has_next = (key += TILE) < end;
      holds_previous = T::LATENT && has_next && is_full();
      fence_proxy_async();  // for the probabilities, and for the next stage if it is full
      hand_over_if(!holds_previous);
      if (!has_next) break;
    }
    finish(softmax, job);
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

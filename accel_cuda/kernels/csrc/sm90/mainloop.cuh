// The consumer warpgroups. Each takes a slice of 64 rows of a job. While the tensor cores run one
// warpgroup's WGMMAs, another does its softmax.
#pragma once

#include "common/score_mod.cuh"
#include "sm90/epilogue.cuh"
#include "sm90/kv_tiles.cuh"
#include "sm90/query_part.cuh"
#include "sm90/stagger.cuh"
#include "sm90/tile_softmax.cuh"
#include "sm90/wgmma.cuh"

template <class T>
struct Consumer {
  using Softmax = TileSoftmax<T>;
  using Scores = typename Softmax::Scores;
  using Probabilities = typename Softmax::Probabilities;
  using Operand = typename T::Operand;
  using Output = typename Softmax::Output;
  // Named barriers make three or more warpgroups issue their WGMMAs in turn (ping-pong). Two fall
  // into turns by themselves. Beside a gather, or with products in 8 bits, turns gain nothing.
  static constexpr bool TAKES_TURNS = T::WARPGROUPS > 2 && !T::SMALL_BLOCKS && !T::QK_8_BIT;
  // Whether a job's first values may have an edge box, which `cp_async` writes.
  static constexpr bool STARTS_AT_EDGE = IS_DESCENDING<T> ? !T::DENSE : T::PAGED && T::WINDOWED;

  const TileParams& p;
  SharedStorage<T>& shared;
  const int warpgroup, warp;  // counted among the consumers, and within the warpgroup
  PipelineState<T::Q_STAGES> q;
  PipelineState<T::KV_STAGES> k, v;

  DEVICE void take_turn() { asm volatile("bar.sync %0, 256;" ::"r"(1 + warpgroup) : "memory"); }
  DEVICE void pass_turn() {
    const int next = warpgroup + 1 == T::WARPGROUPS ? 1 : warpgroup + 2;
    asm volatile("bar.arrive %0, 256;" ::"r"(next) : "memory");
  }

  template <bool ACCUMULATE>
  DEVICE void issue_step(Scores& scores, u32 queries, const uint4* held, int i) {
    const u32 keys = smem_address(shared.k[k.stage]);
    const u64 a = smem_descriptor(queries, i / 4 * T::Q_PANEL_BYTES + i % 4 * 32);
    const u64 b = smem_descriptor(keys, i / 4 * T::KV_PANEL_BYTES + i % 4 * 32);
    const bool is_held = i < T::HELD_STEPS;
    if (T::QK_8_BIT && is_held) wgmma_fp8_rs<ACCUMULATE>(scores, held[i], b);
    else if (T::QK_8_BIT) wgmma_fp8_ss<ACCUMULATE>(scores, a, b);
    else if (is_held) wgmma_rs_transposed<Operand, ACCUMULATE>(scores, held[i], b);
    else wgmma_ss<Operand, ACCUMULATE>(scores, a, b);
  }

  DEVICE void issue_qk(Scores& scores, u32 queries, const uint4* held) {
    issue_step<false>(scores, queries, held, 0);
    UNROLL for (int i = 1; i < T::QK_STEPS; ++i) issue_step<true>(scores, queries, held, i);
  }

  // Gives the warpgroup's rows of the Q tile the keys' type. `unit` takes on their scales.
  DEVICE void convert_queries(u32 q_tile, u32 row, float (&unit)[2]) const {
    UNROLL for (int r = 0; r < 2; ++r) {
      QueryPart<T> part(q_tile, row + 8 * r);
      unit[r] *= T::QK_8_BIT ? part.store_as_fp8() : part.store_as_fp16();
    }
    fence_proxy_async();
    asm volatile("bar.sync %0, 128;" ::"r"(1 + T::WARPGROUPS + warpgroup) : "memory");
  }

  DEVICE void issue_pv(Output& out, const Probabilities& probs, int strip) {
    u32 values = smem_address(shared.v[v.stage]);
    UNROLL for (int i = 2 * strip; i < 2 * strip + 2; ++i) {
      const u64 b = smem_descriptor(values, i * 16 * 128, T::KV_PANEL_BYTES);
      wgmma_rs<Operand>(out, probs + 4 * i, b);
    }
  }

  DEVICE void finish(Softmax& softmax, const Job& job, int (&first_partial)[2]) const {
    if (job.suspends >= 0) return;
    softmax.reduce_sum(0), softmax.reduce_sum(1);
    if (job.split >= 0) {
      UNROLL for (int r = 0; r < 2; ++r) {
        first_partial[r] = first_partial_of<T>(p, job, softmax.row + 8 * r);
      }
    } else {
      UNROLL for (int r = 0; r < 2; ++r) {
        softmax.finalize(r, sink_of<T>(p, softmax.rows(job).head(r)));
      }
    }
  }

  DEVICE void store(const Job& job, const Output& out, const Softmax& softmax,
                    const int (&first_partial)[2], u32 own_rows, u32 warp_row) const {
    if (__builtin_expect(job.suspends >= 0, 0)) {
      return SavedState<T>::save(p, job.suspends, warp_row, out, softmax);
    }
    if (warp_row >= job.tokens * T::GROUP) return;
    if (job.split < 0) store_output<T>(p, job, out, softmax, own_rows, warp_row);
    else store_partial<T>(p, job, out, softmax, first_partial, softmax.row);
  }

  DEVICE u32 staging_rows(u32 warp_row) const {
    if (T::HAS_OUT_PANELS) return smem_address(shared.out) + (4 * warpgroup + warp) * 2048;
    return smem_address(shared.q[q.stage]) + warp_row * 128;
  }

  DEVICE void attend_to_no_keys(const Job& job, u32 warp_row) {
    if (T::HAS_OUT_PANELS) q.release(shared.q_pipeline);
    Softmax softmax(p, warp_row);
    int first_partial[2];
    finish(softmax, job, first_partial);
    store(job, {}, softmax, first_partial, staging_rows(warp_row), warp_row);
  }

  // Each iteration issues this KV tile's Q K^T together with the previous tile's P V. Reading `job`
  // is a slow trip to shared memory, so it is read while WGMMAs run, and at the end all at once.
  DEVICE void attend(const Job& job, int slice, int kv_tiles, bool has_keys, bool has_all_slices) {
    const u32 warp_row = slice * 64 + warp * 16, q_tile = smem_address(shared.q[q.stage]);
    if (__builtin_expect(!kv_tiles, 0)) return attend_to_no_keys(job, warp_row);
    const u32 queries = q_tile + slice * 64 * 128;
    Softmax softmax(p, warp_row);
    Output out;
    Scores scores;
    Probabilities probs;
    // Q K^T times this is q . k. It joins the softmax's scale, unless a hook needs the score.
    constexpr bool HAS_HOOK = T::SOFTCAP || T::ALIBI;
    float unit[2];
    if constexpr (T::QUANTIZED) {
      unit[0] = unit[1] = job.key_scale;
      if (T::QK_8_BIT || T::BF16) convert_queries(q_tile, softmax.row, unit);
      if (!HAS_HOOK) softmax.scale[0] *= unit[0], softmax.scale[1] *= unit[1];
    }
    auto scale_for_hook = [&] {
      if constexpr (T::QUANTIZED && HAS_HOOK) {
        UNROLL for (int i = 0; i < Softmax::SCORES; ++i) scores[i] *= unit[row_of(i)];
      }
    };
    uint4 held[T::HELD_STEPS + 1];
    UNROLL for (int i = 0; i < T::HELD_STEPS; ++i) {
      const int row = warp_row + lane_id() % 16, chunk = 2 * i + lane_id() / 16;
      held[i] = ldmatrix<false>(swizzled(q_tile, T::Q_PANEL_BYTES, row, chunk));
    }
    if (!has_keys) k.wait_full(shared.k_pipeline);
    if (T::SMALL_BLOCKS) fence_proxy_async();  // `cp_async` wrote the tile
    wgmma_fence();
    issue_qk(scores, queries, held);
    wgmma_commit();
    int key = job.first_key;
    const int key_end = visible_keys<T>(p, job.keys, job, (slice * 64 + 63) / T::GROUP).end;
    softmax.find_keys(p, job, warp_row);
    ScoreMod<T> hook(p, softmax.rows(job), key);
    UNROLL for (float& x : out) x = 0.f;
    const bool resumes = job.resumes >= 0;
    if (__builtin_expect(resumes, 0)) {
      SavedState<T>::load(p, job.resumes, warp_row, out, softmax);
    }
    wgmma_wait();
    fence_operand(scores);
    k.release(shared.k_pipeline);
    if (T::HAS_OUT_PANELS && kv_tiles == 1) q.release(shared.q_pipeline);
    // Whether this KV tile's keys, and the previous one's values, are known to have come.
    bool is_ready = k.is_full(shared.k_pipeline) & v.is_full(shared.v_pipeline);
    if (T::SMALL_BLOCKS || STARTS_AT_EDGE) fence_proxy_async();
    scale_for_hook();
    bool is_whole = softmax.start(scores, hook, key, resumes);
    // A vote, or the compiler would work this out again before every turn.
    const bool takes_turns = TAKES_TURNS && __any_sync(FULL_WARP, has_all_slices);
    NO_UNROLL for (int kv_tile = 1;; ++kv_tile) {
      softmax.update(scores, probs, out, hook, p, job, key, is_whole);
      if (kv_tile == kv_tiles) break;
      if (!is_ready) {
        k.wait_full(shared.k_pipeline);
        v.wait_full(shared.v_pipeline);
        if (T::SMALL_BLOCKS || (STARTS_AT_EDGE && kv_tile == 1)) fence_proxy_async();
      }
      if (takes_turns) take_turn();
      fence_operand(out);
      wgmma_fence();
      issue_qk(scores, queries, held);
      UNROLL for (int strip = 0; strip < Softmax::STRIPS; ++strip) issue_pv(out, probs, strip);
      wgmma_commit();
      if (takes_turns) pass_turn();

      // What needs no scores is done while the products run.
      Barrier& k_empty = shared.k_pipeline.empty[k.stage];
      Barrier& v_empty = shared.v_pipeline.empty[v.stage];
      if (T::QUANTIZED) v = k, k.advance();  // the values follow one tile behind
      else k.advance(), v.advance();
      is_ready = k.is_full(shared.k_pipeline) & v.is_full(shared.v_pipeline);
      if (T::SMALL_BLOCKS) fence_proxy_async();
      key = next_kv_tile(shared, job, key);
      is_whole = softmax.is_unmasked(key, T::TILE_KEYS);
      hook = ScoreMod<T>(p, softmax.rows(job), key);

      wgmma_wait();
      fence_operand(scores), fence_operand(out);
      k_empty.arrive(), v_empty.arrive();
      if (T::HAS_OUT_PANELS && kv_tile + 1 == kv_tiles) q.release(shared.q_pipeline);
      scale_for_hook();
    }
    if (!is_ready) v.wait_full(shared.v_pipeline);
    if (!T::DENSE) fence_proxy_async();  // for an edge box or small blocks
    const Job ending = job;
    fence_operand(out);
    UNROLL for (int strip = 0; strip < Softmax::STRIPS; ++strip) {
      if (strip && key + 32 * strip >= key_end) break;
      wgmma_fence();
      issue_pv(out, probs, strip);
      wgmma_commit();
    }
    int first_partial[2];
    finish(softmax, ending, first_partial);
    wgmma_wait();
    fence_operand(out);
    v.release(shared.v_pipeline);
    if constexpr (T::QUANTIZED) {
      UNROLL for (float& x : out) x *= ending.value_scale;
    }
    store(ending, out, softmax, first_partial, staging_rows(warp_row), warp_row);
  }

  // A warpgroup with no rows must still follow the pipelines, to keep count of their phases.
  DEVICE void skip(int kv_tiles) {
    if (T::FREES_Q_EARLY) q.release(shared.q_pipeline);
    NO_UNROLL for (int kv_tile = 0; kv_tile < kv_tiles; ++kv_tile) {
      k.wait_full(shared.k_pipeline);
      k.release(shared.k_pipeline);
      v.wait_full(shared.v_pipeline);
      v.release(shared.v_pipeline);
    }
  }
};

template <class T, class AnyConsumer>
DEVICE void consume_jobs(AnyConsumer consumer, SharedStorage<T>& shared) {
  constexpr bool TAKES_TURNS = Consumer<T>::TAKES_TURNS;
  if (TAKES_TURNS && consumer.warpgroup == T::WARPGROUPS - 1) consumer.pass_turn();
  PipelineState<T::JOB_STAGES> jobs;
  // Small jobs go to the warpgroups in rotation, so that one's start overlaps another's end.
  for (int slice = consumer.warpgroup;; jobs.release(shared.job_pipeline)) {
    consumer.q.wait_full(shared.q_pipeline);  // and so for the job, which its producer has seen
    const Job& job = shared.jobs[jobs.stage];
    const int slices = slices_of<T>(job), kv_tiles = job.kv_tiles;
    const bool has_keys = consumer.k.is_full(shared.k_pipeline);
    if (!slices) break;
    if (slice < slices) consumer.attend(job, slice, kv_tiles, has_keys, slices == T::WARPGROUPS);
    else consumer.skip(kv_tiles);
    if (!T::FREES_Q_EARLY) consumer.q.release(shared.q_pipeline);
    slice += slice < slices ? T::WARPGROUPS - slices : -slices;
  }
}

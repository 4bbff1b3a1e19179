// Turns a warp's scores for one KV tile into probabilities. It works in strips of 32 keys (16
// registers), and skips the strips that no row of the warp sees.
#pragma once

#include "common/score_mod.cuh"
#include "common/softmax.cuh"
#include "sm90/params.cuh"
#include "sm90/traits.cuh"
#include "sm90/wgmma.cuh"

template <class T>
struct TileSoftmax : OnlineSoftmax<T> {
  static constexpr int SCORES = T::TILE_KEYS / 2, STRIPS = T::TILE_KEYS / 32;
  using Scores = float[SCORES];
  using Probabilities = u32[SCORES / 2];
  using Output = float[T::OUT_REGISTERS];

  // As `unmasked.end`, it keeps the warp off the fast path at no cost to that path.
  static constexpr int HUGE_ROWS = -0x7fffffff;

  u32 row;            // the first of the thread's two
  int key_end;        // no row of the warp sees a key from here on
  KeyRange unmasked;  // every row of the warp sees these
  float scale[2];     // from each row's scores to its logits in base 2
  bool has_second_rows;  // whether the job has any of the warp's last eight

  DEVICE TileSoftmax(const Problem& p, u32 warp_row)
      : row(warp_row + lane_id() / 4), scale{p.scale, p.scale} {}

  // Call it before the first KV tile.
  DEVICE void find_keys(const Problem& p, const Job& job, u32 warp_row) {
    has_second_rows = warp_row + 8 < job.tokens * T::GROUP;
    const int first = warp_row / T::GROUP, last = (warp_row + 15) / T::GROUP;
    key_end = warp_row < job.tokens * T::GROUP ? visible_keys<T>(p, job.keys, job, last).end : 0;
    unmasked = visible_to_all<T>(p, {job.keys.begin, key_end}, job, first, last);
    if (T::MASKED) unmasked.end = min(unmasked.end, job.masked_from);
  }

  DEVICE QueryRows<T> rows(const Job& job) const { return {job.kv_head, job.position, row}; }

  DEVICE bool is_unmasked(int key, int count) const { return covers<T>(unmasked, key, count); }

  // Call it on the first KV tile's scores. It guesses each row's maximum from its first logit, and
  // returns `is_whole` for `update`. The range of fp16 is too short for a guess.
  DEVICE bool start(const Scores& scores, const ScoreMod<T>& hook, int key, bool resumes) {
    if (!T::Operand::BF16) return false;
    constexpr float HEADROOM = 32.f;  // so that a low first logit causes no rescale
    const bool guesses = !resumes && is_unmasked(key, 1);
    UNROLL for (int r = 0; r < 2; ++r) {
      const float own = __fmul_rn(hook(scores[2 * r], 2 * r), scale[r]);
      const float first = __shfl_sync(FULL_WARP, own, 0, 4);
      if (guesses) this->row_max[r] = fmaxf(first + HEADROOM, NO_SCORE);
    }
    if (this->has_huge_rows()) unmasked.end = HUGE_ROWS;
    return is_unmasked(key, T::TILE_KEYS);
  }

  // It first tries without taking a maximum: the sums show whether `row_max` had to rise.
  // `is_whole` promises that the KV tile is unmasked.
  DEVICE void update(Scores& scores, Probabilities& probs, Output& out, const ScoreMod<T>& hook,
                     const TileParams& p, const Job& job, int key, bool is_whole) {
    if (is_whole && try_unmasked(scores, probs, hook)) return;
    if (key >= key_end) {
      UNROLL for (u32& pair : probs) pair = 0;
      return;
    }
    fence_operand(scores);  // or the hook is shared with the try, and its results spill
    hook.apply(scores);
    if (!is_whole) {
      apply_mask(scores, p, job, key);
      if (has_plain_maxima() && try_add(exponentiate(scores, probs, scale, key))) return;
    }
    raise_maxima(scores, out, key);
    float scale[2] = {this->scale[0], this->scale[1]};
    if (__builtin_expect(unmasked.end == HUGE_ROWS, 0)) this->prescale_huge_rows(scores, scale);
    add(exponentiate(scores, probs, scale, key));
  }

  DEVICE bool try_unmasked(const Scores& scores, Probabilities& probs, const ScoreMod<T>& hook) {
    // Over an 8-bit cache, a decode waits for its softmax and not for memory.
    if (T::QUANTIZED && !has_second_rows) return try_rows<1>(scores, probs, hook);
    return try_rows<2>(scores, probs, hook);
  }

  template <int ROWS>
  DEVICE bool try_rows(const Scores& scores, Probabilities& probs, const ScoreMod<T>& hook) {
    auto probability = [&](int i) {
      const int r = row_of(i);
      if (!T::CAUSAL_ALIBI) return this->probability(r, hook(scores[i], i), scale[r]);
      const float offset = fmaf(hook.row_term(r), scale[r], -this->row_max[r]);
      return fast_exp2(fmaf(hook.column_term(scores[i], i), scale[r], offset));
    };
    float sums[4], exps[SCORES];
    UNROLL for (int i = 0; i < SCORES; ++i) {
      exps[i] = row_of(i) < ROWS ? probability(i) : 0.f;
      sums[i % 4] = i < 4 || row_of(i) == ROWS ? exps[i] : sums[i % 4] + exps[i];
    }
    UNROLL for (int i = 0; i < SCORES; i += 2) {
      probs[i / 2] = pack<typename T::Operand>(exps[i], exps[i + 1]);
    }
    return try_add({sums[0] + sums[1], sums[2] + sums[3]});
  }

  // These take a KV tile's sums for the two rows.
  DEVICE void add(float2 sums) { this->row_sum[0] += sums.x, this->row_sum[1] += sums.y; }
  DEVICE bool try_add(float2 sums) {
    if (__any_sync(FULL_WARP, fmaxf(sums.x, sums.y) > 1 << T::RESCALE_THRESHOLD - 1)) return false;
    add(sums);
    return true;
  }

  // Whether each row of the warp has seen a key, and none is huge.
  DEVICE bool has_plain_maxima() const {
    const float largest = fmaxf(fabsf(this->row_max[0]), fabsf(this->row_max[1]));
    return __all_sync(FULL_WARP, largest <= HUGE_LOGIT);
  }

  DEVICE void apply_mask(Scores& scores, const TileParams& p, const Job& job, int key) const {
    const Mask<T> mask(p, job.keys, job, rows(job), {job.masked_from, job.kv_offset});
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
      const int first = key + 32 * strip;
      if (first >= key_end) break;
      if (!is_unmasked(first, 32)) mask.template apply<32>(scores + 16 * strip, first);
    }
  }

  DEVICE void raise_maxima(const Scores& scores, Output& out, int key) {
    float largest[4] = {-INF, -INF, -INF, -INF}, factor[2];
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
      if (key + 32 * strip >= key_end) break;
      UNROLL for (int i = 0; i < 16; ++i) {
        largest[i % 4] = fmaxf(largest[i % 4], scores[16 * strip + i]);
      }
    }
    const bool has_output = fmaxf(this->row_max[0], this->row_max[1]) != NO_SCORE;
    UNROLL for (int r = 0; r < 2; ++r) {
      const float score = row_reduce_max(fmaxf(largest[2 * r], largest[2 * r + 1]));
      factor[r] = this->raise_max(r, __fmul_rn(score, scale[r]));
    }
    const bool has_risen = factor[0] != 1.f || factor[1] != 1.f;
    if (__any_sync(FULL_WARP, has_output && has_risen)) this->rescale(out, factor);
    if (this->has_huge_rows()) unmasked.end = HUGE_ROWS;
  }

  // Returns the sums.
  DEVICE float2 exponentiate(const Scores& scores, Probabilities& probs, const float (&scale)[2],
                             int key) const {
    float sums[4] = {};
    UNROLL for (u32& pair : probs) pair = 0;
    UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
      if (key + 32 * strip >= key_end) break;
      UNROLL for (int i = 16 * strip; i < 16 * strip + 16; i += 2) {
        const float a = this->probability(row_of(i), scores[i], scale[row_of(i)]);
        const float b = this->probability(row_of(i), scores[i + 1], scale[row_of(i)]);
        probs[i / 2] = pack<typename T::Operand>(a, b);
        sums[i % 4] += a, sums[i % 4 + 1] += b;
      }
    }
    return {sums[0] + sums[1], sums[2] + sums[3]};
  }
};

// Turns a warp's scores for one KV tile into fp8 probabilities.
#pragma once

#include "sm90/bytes.cuh"
#include "sm90/tile_softmax.cuh"

template <class T>
struct Fp8Softmax : TileSoftmax<T> {
  using Base = TileSoftmax<T>;
  using Base::Base, Base::row_max, Base::row_sum, Base::scale;
  using Scores = typename Base::Scores;
  using Probabilities = u32[Base::SCORES / 4];
  // fp8's range is short, so a row's largest probability is kept near its top: at 2 to this power
  // when the maximum is raised, and at most RESCALE_THRESHOLD above it.
  static constexpr float TOP = 8.8f - T::RESCALE_THRESHOLD;

  // Returns false if the tile is masked or a maximum may have to rise. Then `update` must follow.
  // Both give the same bits. Asking about the mask last keeps a branch out of the arithmetic.
  DEVICE bool try_fast_update(const Scores& scores, Probabilities& probs, bool is_unmasked) {
    float sums[2] = {row_sum[0], row_sum[1]};
    const float largest = exponentiate(scores, probs, sums);
    if (__any_sync(FULL_WARP, largest > 0.99f * FP8_MAX) || !is_unmasked) return false;
    row_sum[0] = sums[0], row_sum[1] = sums[1];
    return true;
  }

  // With IS_FIRST, the output is new and a maximum may fall too. After one key that stands out,
  // the probabilities of all others would else be too small. The slack spares later rescales.
  template <bool IS_FIRST>
  DEVICE void update(Scores& scores, Probabilities& probs, typename Base::Output& out,
                     const TileParams& p, const Job& job, int key) {
    constexpr float SLACK = 6.f;
    if (!this->is_unmasked(key, T::TILE_KEYS)) {
      const Mask<T> mask(p, job.keys, job, this->rows(job), {NO_KEY, 0});
      UNROLL for (int i = 0; i < Base::STRIPS; ++i) {
        mask.template apply<32>(scores + 16 * i, key + 32 * i);
      }
    }
    float largest[4] = {-INF, -INF, -INF, -INF}, factor[2];
    UNROLL for (int i = 0; i < Base::SCORES; ++i) largest[i % 4] = fmaxf(largest[i % 4], scores[i]);
    UNROLL for (int r = 0; r < 2; ++r) {
      const float score = row_reduce_max(fmaxf(largest[2 * r], largest[2 * r + 1]));
      const float wanted = __fmul_rn(score, scale[r]) - TOP;
      if (IS_FIRST) row_max[r] = fminf(row_max[r], fmaxf(wanted + SLACK, NO_SCORE));
      if (IS_FIRST) row_sum[r] = 0.f;
      factor[r] = this->raise_max(r, wanted);
    }
    if (!IS_FIRST) this->rescale(out, factor);
    if (__builtin_expect(this->has_huge_rows(), 0)) {
      this->unmasked.end = Base::HUGE_ROWS;
      this->prescale_huge_rows(scores, scale);
    }
    exponentiate(scores, probs, row_sum);
  }

  // A register holds the two columns of each of two groups of eight, and V's keys lie in that
  // order. Returns the largest sum of a register.
  DEVICE float exponentiate(const Scores& scores, Probabilities& probs, float (&sums)[2]) const {
    float largest = 0.f;
    UNROLL for (int i = 0; i < Base::SCORES / 4; ++i) {
      const int r = i % 2;
      float x[4];
      UNROLL for (int j = 0; j < 4; ++j) {
        x[j] = this->probability(r, scores[i / 2 * 8 + j / 2 * 4 + 2 * r + j % 2], scale[r]);
      }
      probs[i] = pack_fp8(x[0], x[1], x[2], x[3]);
      const float sum = (x[0] + x[1]) + (x[2] + x[3]);
      sums[r] += sum, largest = fmaxf(largest, sum);
    }
    return largest;
  }
};

// Turns a warp's int scores for one KV tile into fp8 probabilities.
#pragma once

#include "sm90/bytes.cuh"
#include "sm90/tile_softmax.cuh"

template <class T>
struct Fp8Softmax : TileSoftmax<T> {
  using Base = TileSoftmax<T>;
  using Base::Base;
  using Scores = typename Base::Scores;
  using Probabilities = u32[Base::SCORES / 4];
  // fp8's range is short, so a row's largest probability is kept near its top: at 2 to this power
  // when the maximum is raised, and at most RESCALE_THRESHOLD above it.
  static constexpr float TOP = 8.8f - T::RESCALE_THRESHOLD;

  float largest[2];  // of the thread's logits in this tile, less TOP

  // Converts and masks the scores, and finds their maxima. `scale` must be the tile's.
  DEVICE void scan(Scores& scores, const int (&products)[Base::SCORES], const TileParams& p,
                   const Job& job, int key) {
    auto convert = [&] { UNROLL for (int i = 0; i < Base::SCORES; ++i) scores[i] = products[i]; };
    if (__builtin_expect(this->is_unmasked(key, T::TILE_KEYS), 1)) {
      UNROLL for (int r = 0; r < 2; ++r) {
        int most = max(products[2 * r], products[2 * r + 1]);
        UNROLL for (int i = 2 * r + 4; i < Base::SCORES; i += 4) {
          most = __vimax3_s32(most, products[i], products[i + 1]);
        }
        largest[r] = most;
      }
      convert();
    } else {
      convert();
      const Mask<T> mask(p, job.keys, job, this->rows(job), {NO_KEY, 0});
      UNROLL for (int i = 0; i < Base::STRIPS; ++i) {
        mask.template apply<32>(scores + 16 * i, key + 32 * i);
      }
      largest[0] = largest[1] = -INF;
      UNROLL for (int i = 0; i < Base::SCORES; ++i) {
        largest[row_of(i)] = fmaxf(largest[row_of(i)], scores[i]);
      }
    }
    UNROLL for (int r = 0; r < 2; ++r) largest[r] = __fmul_rn(largest[r], this->scale[r]) - TOP;
  }

  // For a new output, a maximum may fall. After one key that stands out, the probabilities
  // of all others would else be too small for fp8. The slack spares most rescales that follow.
  DEVICE void restart() {
    constexpr float SLACK = 6.f;
    UNROLL for (int r = 0; r < 2; ++r) {
      const float near = fmaxf(row_reduce_max(largest[r]) + SLACK, NO_SCORE);
      this->row_max[r] = fminf(this->row_max[r], near), this->row_sum[r] = 0.f;
    }
  }

  // A huge row needs the slow path at every tile.
  DEVICE bool must_raise() const {
    const float(&row_max)[2] = this->row_max;
    const float excess = fmaxf(largest[0] - row_max[0], largest[1] - row_max[1]);
    const bool is_huge = fmaxf(fabsf(row_max[0]), fabsf(row_max[1])) > 8192.f;
    return __any_sync(FULL_WARP, excess > T::RESCALE_THRESHOLD || is_huge);
  }

  // A register holds the two columns of each of two groups of eight. V's keys lie in that order.
  template <bool IS_FIRST>
  DEVICE void update(Scores& scores, Probabilities& probs, float (&out)[T::OUT_REGISTERS]) {
    if (__builtin_expect(must_raise(), 0)) {
      float factor[2];
      UNROLL for (int r = 0; r < 2; ++r) factor[r] = this->raise_max(r, row_reduce_max(largest[r]));
      if (!IS_FIRST) this->rescale(out, factor);
      if (this->has_huge_rows()) this->prescale_huge_rows(scores, this->scale);
    }
    UNROLL for (int i = 0; i < Base::SCORES / 4; ++i) {
      const int r = i % 2;
      float x[4];
      UNROLL for (int j = 0; j < 4; ++j) {
        x[j] = this->probability(r, scores[i / 2 * 8 + j / 2 * 4 + 2 * r + j % 2], this->scale[r]);
      }
      probs[i] = pack_fp8(x[0], x[1], x[2], x[3]);
      this->row_sum[r] += (x[0] + x[1]) + (x[2] + x[3]);
    }
  }
};

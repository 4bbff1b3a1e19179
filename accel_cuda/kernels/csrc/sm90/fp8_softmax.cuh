// Turns a warp's scores for one KV tile into fp8 probabilities, with no exponential.
//
// Read as a number, an fp8 byte is eight times its value's logarithm plus 56, within 0.7. So the
// byte is the logit on that scale, rounded. The error, of 3.1%, is little above the 2.7% of any
// rounding to fp8. The tensor cores sum the probabilities, so that they are normalized as they are.
#pragma once

#include "sm90/tile_softmax.cuh"

template <class T>
struct Fp8Softmax : TileSoftmax<T> {
  using Base = TileSoftmax<T>;
  using Base::Base, Base::row_max, Base::scale;
  using Scores = typename Base::Scores;
  using Probabilities = u32[Base::SCORES / 4];
  static constexpr u32 LARGEST_BYTE = 126;
  // fp8's range is short, so a row's largest probability is kept near its top: at 2 to this power
  // when the maximum is raised, and at most RESCALE_THRESHOLD above it.
  static constexpr float TOP = LARGEST_BYTE / 8.f - 7 - T::RESCALE_THRESHOLD;
  static constexpr float MEAN_RATIO = 1.04f;  // of a byte's value to the power that it stands for

  // Returns false if a maximum may have to rise. Then `update` must follow. Both give the same bits.
  DEVICE bool try_fast_update(const Scores& scores, Probabilities& probs) const {
    const u32 most = encode(scores, probs, scale, row_max);
    return !__any_sync(FULL_WARP, max(most >> 16, most & 0xffff) >= LARGEST_BYTE);
  }

  // With IS_FIRST, the output is new and a maximum may fall too. After one key that stands out,
  // the probabilities of all others would else be too small. The slack spares later rescales.
  template <bool IS_FIRST>
  DEVICE void update(Scores& scores, Probabilities& probs, float (&out)[T::OUT_REGISTERS],
                     const TileParams& p, const Job& job, int key) {
    constexpr float SLACK = T::SLACK;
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
      if (IS_FIRST) this->row_sum[r] = 0.f;
      factor[r] = this->raise_max(r, wanted);
    }
    if (!IS_FIRST) this->rescale(out, factor);
    float subtracted[] = {row_max[0], row_max[1]};
    if (__builtin_expect(this->has_huge_rows(), 0)) {  // rounding could pass the largest byte
      this->unmasked.end = Base::HUGE_ROWS;
      this->prescale_huge_rows(scores, scale);
      UNROLL for (int i = 0; i < Base::SCORES; ++i) {
        const float most = row_max[row_of(i)];
        if (is_huge(most)) scores[i] = fminf(scores[i] - most, TOP + T::RESCALE_THRESHOLD);
      }
      UNROLL for (float& most : subtracted) most = is_huge(most) ? 0.f : most;
    }
    encode(scores, probs, scale, subtracted);
  }

  // The bits of a subnormal fp16 count steps of 2^-24, so one conversion rounds two bytes and
  // clamps them at zero. A register holds the two columns of each of two groups of eight, and V's
  // keys lie in that order. Returns the largest of each half of the conversions.
  static DEVICE u32 encode(const Scores& scores, Probabilities& probs, const float (&scale)[2],
                           const float (&row_max)[2]) {
    constexpr float STEPS = 8 * 0x1p-24f;
    u32 most[2] = {};
    UNROLL for (int i = 0; i < Base::SCORES / 4; ++i) {
      const int r = i % 2;
      const float slope = scale[r] * STEPS, intercept = (7 - row_max[r]) * STEPS;
      u32 pairs[2];
      UNROLL for (int j = 0; j < 2; ++j) {
        const float* two = scores + i / 2 * 8 + j * 4 + 2 * r;
        asm("cvt.rn.relu.f16x2.f32 %0, %2, %1;"
            : "=r"(pairs[j])
            : "f"(fmaf(two[0], slope, intercept)), "f"(fmaf(two[1], slope, intercept)));
      }
      most[r] = __vimax3_u16x2(most[r], pairs[0], pairs[1]);
      probs[i] = __byte_perm(pairs[0], pairs[1], 0x6420);
    }
    return __vmaxu2(most[0], most[1]);
  }
};

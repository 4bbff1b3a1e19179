// The online softmax of a thread's two rows, in base 2.
#pragma once

#include "common/layout.cuh"
#include "common/params.cuh"

// The maximum of a row that has seen no key: the lowest finite float, as -inf would give NaN.
constexpr float NO_SCORE = -3.402823466e38f;

// Past this size, a float's rounding error shows in the probabilities.
constexpr float HUGE_LOGIT = 8192.f;

DEVICE bool is_huge(float row_max) { return fabsf(row_max) > HUGE_LOGIT && row_max != NO_SCORE; }

// A row that sees no key has a sum of zero, and an output of zeros.
DEVICE float divide_or_zero(float x, float sum) {
  const float quotient = x * fast_reciprocal(sum);
  return sum == 0.f ? 0.f : quotient;
}

// The head's attention sink in base 2, or -inf if there is none.
template <class T>
DEVICE float sink_of(const Params& p, int head) {
  if (!T::SINKS || !p.sinks) return -INF;
  if (p.sinks_are_float32) return ((const float*)p.sinks)[head] * LOG2_E;
  return to_float<T>(((const u16*)p.sinks)[head]) * LOG2_E;
}

// The rescale is lazy: `row_max` rises only for a logit that passes it by RESCALE_THRESHOLD. So
// probabilities may be above 1, and most KV tiles leave the output as it is.
template <class T>
struct OnlineSoftmax {
  float row_max[2] = {NO_SCORE, NO_SCORE};
  float row_sum[2] = {0.f, 0.f};  // of this thread's columns, until `reduce_sum`

  // Whether any row of the warp must rise. Each thread gives the maxima of its own logits.
  DEVICE bool must_raise(const float (&largest)[2]) const {
    const float excess = fmaxf(largest[0] - row_max[0], largest[1] - row_max[1]);
    return __any_sync(FULL_WARP, excess > T::RESCALE_THRESHOLD);
  }

  // Takes the row's largest logit in a KV tile. Returns the factor to give to `rescale`.
  DEVICE float raise_max(int r, float largest) {
    const float old = row_max[r];
    row_max[r] = largest - old > T::RESCALE_THRESHOLD ? largest : old;
    return fast_exp2(old - row_max[r]);
  }

  template <int N>
  DEVICE void rescale(float (&out)[N], const float (&factor)[2]) {
    UNROLL for (int i = 0; i < N; ++i) out[i] *= factor[row_of(i)];
    row_sum[0] *= factor[0], row_sum[1] *= factor[1];
  }

  // A huge row must come already scaled, with a scale of 1: see `prescale_huge_rows`.
  DEVICE float probability(int r, float score, float scale = 1.f) const {
    return fast_exp2(fmaf(score, scale, -row_max[r]));
  }

  DEVICE bool has_huge_rows() const {
    return __any_sync(FULL_WARP, is_huge(row_max[0]) || is_huge(row_max[1]));
  }

  // The fused multiply-add in `probability` keeps the product's rounding error, which `row_max` has
  // lost. In a huge row, that error alone would overflow. So its scores are rounded first.
  template <int N>
  DEVICE void prescale_huge_rows(float (&scores)[N], float (&scale)[2]) const {
    UNROLL for (int i = 0; i < N; ++i) {
      if (is_huge(row_max[row_of(i)])) scores[i] = __fmul_rn(scores[i], scale[row_of(i)]);
    }
    UNROLL for (int r = 0; r < 2; ++r) scale[r] = is_huge(row_max[r]) ? 1.f : scale[r];
  }

  DEVICE void reduce_sum(int r) { row_sum[r] = row_reduce_sum(row_sum[r]); }

  // Ends a row after `reduce_sum`. It works in place to save registers: read the results below.
  DEVICE void finalize(int r, float sink) {
    float sum = row_sum[r], factor = 1.f;
    if (T::SINKS) {
      const float raised = fmaxf(row_max[r], sink);
      factor = fast_exp2(row_max[r] - raised);
      sum = sum * factor + fast_exp2(sink - raised);
      row_max[r] = raised;
    }
    row_max[r] += fast_log2(sum);
    row_sum[r] = divide_or_zero(factor, sum);
  }

  DEVICE float final_lse(int r) const { return row_max[r] * LN_2; }
  DEVICE float final_scale(int r) const { return row_sum[r]; }
};

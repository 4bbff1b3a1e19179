// The hook that changes scores before the mask and the softmax.
#pragma once

#include "common/layout.cuh"
#include "common/params.cuh"

// The tanh instruction's error, times a cap of 50, would show in the result.
DEVICE float accurate_tanh(float x) {
  float far = 1.f - __fdividef(2.f, fast_exp2(2.f * LOG2_E * x) + 1.f);
  return fabsf(x) < 0.04f ? x - x * x * x * (1.f / 3) : far;
}

// Takes q . k. The result times `p.scale` is the logit in base 2. Unused arguments cost nothing.
template <class T>
DEVICE float score_mod(const Params& p, float score, int head, int position, int key) {
  if (T::SOFTCAP) score = accurate_tanh(score * p.softcap_scale);
  return score;
}

// Applies the hook to a fragment whose first column is `key`.
template <class T, int N>
DEVICE void apply_score_mod(const Params& p, float (&scores)[N], QueryRows<T> rows, int key) {
  UNROLL for (int i = 0; i < N; ++i) {
    const int r = row_of(i), column = first_column() + column_of(i);
    scores[i] = score_mod<T>(p, scores[i], rows.head(r), rows.position(r), key + column);
  }
}

// The hook that changes scores before the mask and the softmax.
#pragma once

#include "common/layout.cuh"
#include "common/params.cuh"

// The tanh instruction's error, times a cap of 50, would show in the result.
DEVICE float accurate_tanh(float x) {
  float far = 1.f - __fdividef(2.f, fast_exp2(2.f * LOG2_E * x) + 1.f);
  return fabsf(x) < 0.04f ? x - x * x * x * (1.f / 3) : far;
}

// Takes q . k. The result times `p.scale` is the logit in base 2. `distance` is the query's
// position less the key's. Unused arguments cost nothing.
template <class T>
DEVICE float score_mod(const Params& p, float score, float slope, float distance) {
  if (T::SOFTCAP) score = accurate_tanh(score * p.softcap_scale);
  if (T::ALIBI) score = fmaf(-slope, fabsf(distance), score);
  return score;
}

// Applies the hook to a fragment whose first column is `key`.
template <class T, int N>
DEVICE void apply_score_mod(const Params& p, float (&scores)[N], QueryRows<T> rows, int key) {
  const float* slopes = p.optional.alibi_slopes;
  float slope[2], distance[2];
  UNROLL for (int r = 0; r < 2; ++r) {
    slope[r] = T::ALIBI && slopes ? slopes[rows.head(r)] * p.bias_scale : 0.f;
    distance[r] = rows.position(r) - key - first_column();
  }
  UNROLL for (int i = 0; i < N; ++i) {
    scores[i] = score_mod<T>(p, scores[i], slope[row_of(i)], distance[row_of(i)] - column_of(i));
  }
}

// An 8-bit cache holds its numbers divided by these.
DEVICE float key_scale_of(const Params& p, int kv_head) {
  return p.optional.key_scale[kv_head * p.optional.key_scale_stride];
}

DEVICE float value_scale_of(const Params& p, int kv_head) {
  return p.optional.value_scale[kv_head * p.optional.value_scale_stride];
}

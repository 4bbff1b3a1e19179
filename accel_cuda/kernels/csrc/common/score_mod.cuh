// The hook that changes scores before the mask and the softmax.
#pragma once

#include "common/layout.cuh"
#include "common/params.cuh"

// The tanh instruction's error, times a cap of 50, would show in the result.
DEVICE float accurate_tanh(float x) {
  float far = 1.f - __fdividef(2.f, fast_exp2(2.f * LOG2_E * x) + 1.f);
  return fabsf(x) < 0.04f ? x - x * x * x * (1.f / 3) : far;
}

// The hook, for a fragment whose first column is `key`. It takes q . k, and its result times
// `p.scale` is the logit in base 2. Making one reads memory, so do that while waiting.
template <class T>
struct ScoreMod {
  float softcap_scale;
  float slope[2], distance[2];  // of each row; the latter from the thread's first column

  DEVICE ScoreMod(const Params& p, QueryRows<T> rows, int key) : softcap_scale(p.softcap_scale) {
    const float* slopes = p.optional.alibi_slopes;
    UNROLL for (int r = 0; r < 2; ++r) {
      slope[r] = T::ALIBI && slopes ? slopes[rows.head(r)] * p.bias_scale : 0.f;
      distance[r] = rows.position(r) - key - first_column();
    }
  }

  DEVICE float capped(float score) const {
    return T::SOFTCAP ? accurate_tanh(score * softcap_scale) : score;
  }

  // Of register `i`.
  DEVICE float operator()(float score, int i) const {
    if (!T::ALIBI) return capped(score);
    return fmaf(-slope[row_of(i)], fabsf(distance[row_of(i)] - column_of(i)), capped(score));
  }

  // For keys at or before the query, the hook is the sum of these two, which saves an addition.
  DEVICE float row_term(int r) const { return -slope[r] * distance[r]; }
  DEVICE float column_term(float score, int i) const {
    return fmaf(slope[row_of(i)], column_of(i), capped(score));
  }

  template <int N>
  DEVICE void apply(float (&scores)[N]) const {
    UNROLL for (int i = 0; i < N; ++i) scores[i] = (*this)(scores[i], i);
  }
};

template <class T, int N>
DEVICE void apply_score_mod(const Params& p, float (&scores)[N], QueryRows<T> rows, int key) {
  ScoreMod<T>(p, rows, key).apply(scores);
}

// An 8-bit cache holds its numbers divided by these.
DEVICE float key_scale_of(const Params& p, int kv_head) {
  return p.optional.key_scale[kv_head * p.optional.key_scale_stride];
}

DEVICE float value_scale_of(const Params& p, int kv_head) {
  return p.optional.value_scale[kv_head * p.optional.value_scale_stride];
}

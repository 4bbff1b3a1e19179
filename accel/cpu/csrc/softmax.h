// A panel of query rows, and its online softmax.
#pragma once

#include "vector.h"

constexpr int PANEL_ROWS = 2 * LANES;

// The least width that holds these rows, or a full panel's.
inline int panel_width(int64_t rows) {
  int width = 1;
  while (width < rows && width < PANEL_ROWS) width *= 2;
  return width;
}

// Rows that share a KV head. In the arrays, entry i is for row i % width: a vector of scores holds
// several keys if the panel is narrower than it is.
struct alignas(64) Panel {
  float maxima[PANEL_ROWS], sums[PANEL_ROWS], corrections[PANEL_ROWS], slopes[PANEL_ROWS];
  int32_t first_keys[PANEL_ROWS], key_ends[PANEL_ROWS], positions[PANEL_ROWS];
  float *q, *out;
  int rows, width;
  float scale, softcap;
  bool has_slopes, has_tree;

  bool sees_any(int first, int end) const {
    return first_keys[0] < end && first < key_ends[rows - 1];
  }
  bool sees_all(int first, int end) const {
    return first_keys[rows - 1] <= first && end <= key_ends[0];
  }

  float sum_of(int row) const {
    float sum = sums[row];
    for (int i = row + width; i < LANES; i += width) sum += sums[i];
    return sum;
  }

  // Scales, caps, biases and masks the products with keys `first` to `end`, and any overrun.
  // If there is only the scale, it is left to `make_weights`. The result is the factor still due.
  NOINLINE float make_logits(float* scores, int first, int end) const {
#define LANE(i) i
    const int step = max(width, LANES), keys_per_step = step / width;
    const int total = (end - first + (end - first) % 2) * width;
    const bool is_masked = !sees_all(first, end) || (end - first) % max(keys_per_step, 2);
    if (!is_masked && !softcap && !has_slopes && !has_tree) return scale;
    for (int lane = 0; lane < width; lane += LANES) {
      Ints keys = (Ints{EACH_LANE(LANE)} >> __builtin_ctz(width)) + first;
      Ints firsts = load<Ints>(first_keys + lane), own = load<Ints>(positions + lane);
      Ints ends = min(load<Ints>(key_ends + lane), Ints{} + end);
      const Floats factor = splat(scale), slope = load<Floats>(slopes + lane);
      const float cap = softcap;
      const bool is_biased = has_slopes;
      for (int i = lane; i < total; i += step, keys += keys_per_step) {
        Floats x = load<Floats>(scores + i) * factor;
        if (cap) x = tanh(x / cap) * cap;
        if (is_biased) x -= slope * absolute(__builtin_convertvector(own - keys, Floats));
        if (is_masked) x = select(keys < firsts, splat(-INF), select(keys < ends, x, splat(-INF)));
        store(scores + i, x);
      }
    }
    return 1;
  }

  // Turns logits into weights, and finds by how much the output so far must shrink.
  NOINLINE void make_weights(float* scores, int count, float factor) {
    const int step = max(width, LANES), total = (count + count % 2) * width;
    for (int lane = 0; lane < width; lane += LANES) {
      Floats before = load<Floats>(maxima + lane), top = before, sum = {};
      for (int i = lane; i < total; i += step) {
        Floats logit = load<Floats>(scores + i) * factor;
        store(scores + i, logit);
        top = max(top, logit);
      }
      top = max_across(top, width);
      Floats shift = select(top == -INF, Floats{}, top), correction = exp(before - shift);
      for (int i = lane; i < total; i += step) {
        Floats weight = exp(load<Floats>(scores + i) - shift);
        store(scores + i, weight);
        sum += weight;
      }
      store(maxima + lane, top);
      store(corrections + lane, correction);
      store(sums + lane, load<Floats>(sums + lane) * correction + sum);
    }
  }

  // In place, the weights of keys 2j and 2j + 1 become pair j. The panel is whole vectors wide.
  void pair_weights(float* scores, int count) const {
    const int step = width;
    for (int j = 0; j < count; j += 2)
      for (int lane = 0; lane < step; lane += LANES) {
        const float* low = scores + j * step + lane;
        store(scores + j / 2 * step + lane, pair_up(load<Floats>(low), load<Floats>(low + step)));
      }
  }
};

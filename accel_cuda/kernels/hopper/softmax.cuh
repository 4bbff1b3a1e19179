// One thread's share of a warpgroup's 64 rows: two rows, and in each, two of every eight columns.
// Register `i` of a product holds row `i / 2 % 2` and column `i / 4 * 8 + i % 2 + 2 * (lane % 4)`.

constexpr int SCORES = TILE_KEYS / 2, OUTPUTS = V_PANELS * 32;
constexpr float NO_SCORE = -1e30f;
// A row's reference score is raised only when a score passes it by this much, in base 2. Weights
// stay below 256, and most steps need not rescale the output.
constexpr float HEADROOM = 8.f;

DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

DEVICE float across_row(float x, bool is_max) {
  UNROLL for (int distance = 1; distance <= 2; distance *= 2) {
    float other = __shfl_xor_sync(WHOLE_WARP, x, distance);
    x = is_max ? fmaxf(x, other) : x + other;
  }
  return x;
}

// The tanh instruction's error, times a cap of 50, would show in the result.
DEVICE void cap_scores(float (&scores)[SCORES], float cap_scale) {
  UNROLL for (int i = 0; i < SCORES; ++i) {
    float x = scores[i] * cap_scale;
    float far = 1.f - __fdividef(2.f, fast_exp2(2.f * LOG2_E * x) + 1.f);
    scores[i] = fabsf(x) < 0.04f ? x - x * x * x * (1.f / 3) : far;
  }
}

template <bool LATER_KEYS>
DEVICE void hide_keys(float (&scores)[SCORES], const Params& p, const Item& item, int row, int key) {
  key += lane_id() % 4 * 2;
  UNROLL for (int r = 0; r < 2; ++r) {
    int position = item.position + (u32)(row + 8 * r) / GROUP;
    int limit = LATER_KEYS ? min(item.end, position + p.right + 1) - key
                           : max(item.begin, position - p.left) - key;
    UNROLL for (int i = 0; i < SCORES; ++i) {
      if (i / 2 % 2 == r && (column_of(i) >= limit) == LATER_KEYS) scores[i] = -INFINITE;
    }
  }
}

DEVICE void hide_holes(float (&scores)[SCORES], const Params& p, const Item& item, int key) {
  const unsigned char* mask = p.mask + item.source * p.mask_outer;
  UNROLL for (int first = 0; first < TILE_KEYS; first += 32) {
    int own = key + first + lane_id();
    u32 shown = __ballot_sync(WHOLE_WARP, own < item.end && mask[own]) >> lane_id() % 4 * 2;
    UNROLL for (int i = first / 2; i < first / 2 + 16 && i < SCORES; ++i) {
      if (!(shown >> (column_of(i) - first) & 1)) scores[i] = -INFINITE;
    }
  }
}

struct Softmax {
  float top[2] = {NO_SCORE, NO_SCORE}, sum[2] = {0.f, 0.f}, shrink[2];

  // Turns scores into weights.
  DEVICE void weigh(float (&scores)[SCORES], float scale) {
    float most[4], part[4];
    UNROLL for (int i = 0; i < SCORES; ++i) {
      most[i % 4] = i < 4 ? scores[i] : fmaxf(most[i % 4], scores[i]);
    }
    UNROLL for (int r = 0; r < 2; ++r) {
      float seen = across_row(fmaxf(most[2 * r], most[2 * r + 1]), true) * scale;
      float raised = seen > top[r] + HEADROOM ? seen : top[r];
      shrink[r] = fast_exp2(top[r] - raised);
      top[r] = raised;
    }
    UNROLL for (int i = 0; i < SCORES; ++i) {
      scores[i] = fast_exp2(fmaf(scores[i], scale, -top[i / 2 % 2]));
      part[i % 4] = i < 4 ? scores[i] : part[i % 4] + scores[i];
    }
    UNROLL for (int r = 0; r < 2; ++r) sum[r] = sum[r] * shrink[r] + (part[2 * r] + part[2 * r + 1]);
  }

  DEVICE void rescale(float (&outputs)[OUTPUTS]) {
    if (__any_sync(WHOLE_WARP, shrink[0] != 1.f || shrink[1] != 1.f)) {
      UNROLL for (int i = 0; i < OUTPUTS; ++i) outputs[i] *= shrink[i / 2 % 2];
    }
  }

  // What to multiply the row's outputs by. Leaves its log-sum-exp, in base 2, in `top`.
  DEVICE float finish(int r, float sink) {
    float total = across_row(sum[r], false), kept = 1.f;
    if (SINKS) {
      float raised = fmaxf(top[r], sink);
      kept = fast_exp2(top[r] - raised);
      total = total * kept + fast_exp2(sink - raised);
      top[r] = raised;
    }
    top[r] += __log2f(total);
    return total == 0.f ? 0.f : __fdividef(kept, total);
  }
};

// One thread's share of a warpgroup's 64 rows: two rows, and in each, two of every eight columns.
// Register `i` of a product holds row `i / 2 % 2` and column `i / 4 * 8 + i % 2 + 2 * (lane % 4)`.
// A strip is 32 keys, or 16 registers.

constexpr int SCORES = TILE_KEYS / 2, STRIPS = TILE_KEYS / 32, OUTPUTS = V_PANELS * 32;
constexpr float NO_SCORE = -3.402823466e38f;  // the lowest finite float

// Past this size, a float's rounding error shows in the weights.
DEVICE bool is_huge(float top) { return fabsf(top) > 8192.f && top != NO_SCORE; }

using Scores = float[SCORES];
using Weights = u32[SCORES / 2];
using Outputs = float[OUTPUTS];

DEVICE constexpr int column_of(int i) { return i / 4 * 8 + i % 2; }

DEVICE float across_row(float x, bool is_max) {
  UNROLL for (int distance = 1; distance <= 2; distance *= 2) {
    float other = __shfl_xor_sync(WHOLE_WARP, x, distance);
    x = is_max ? fmaxf(x, other) : x + other;
  }
  return x;
}

// The tanh instruction's error, times a cap of 50, would show in the result.
DEVICE float capped(float score, float cap_scale) {
  float x = score * cap_scale;
  float far = 1.f - __fdividef(2.f, fast_exp2(2.f * LOG2_E * x) + 1.f);
  return fabsf(x) < 0.04f ? x - x * x * x * (1.f / 3) : far;
}

DEVICE void cap_scores(Scores& scores, float cap_scale) {
  UNROLL for (int i = 0; i < SCORES; ++i) scores[i] = capped(scores[i], cap_scale);
}

// Which keys a warp's 16 rows see. Some row sees the keys before `end`, and all rows see those
// from `clear_begin` to `clear_end`.
struct Sight {
  int row, end, clear_begin, clear_end;

  DEVICE Sight(const Params& p, const Item& item, u32 warp_row) : row(warp_row + lane_id() / 4) {
    int first = item.position + warp_row / GROUP, last = item.position + (warp_row + 15) / GROUP;
    end = warp_row < item.tokens * GROUP ? min(item.end, last + p.right + 1) : 0;
    clear_begin = max(item.begin, last - p.left);
    clear_end = MASKED && item.has_holes ? 0 : min(end, first + p.right + 1);
  }

  DEVICE bool is_clear(int key, int keys) const {
    return key + keys <= clear_end && (!WINDOWED || key >= clear_begin);
  }
};

// Which keys a thread's own two rows see.
struct Limits {
  int begin[2], end[2], item_end;
  const unsigned char* mask;

  DEVICE Limits(const Params& p, const Item& item, u32 row) : item_end(item.end) {
    mask = MASKED && item.has_holes ? p.mask + item.source * p.mask_outer : nullptr;
    UNROLL for (int r = 0; r < 2; ++r) {
      int position = item.position + (row + 8 * r) / GROUP;
      begin[r] = max(item.begin, position - p.left), end[r] = min(item.end, position + p.right + 1);
    }
  }

  DEVICE void hide(float* strip, int key) const {
    u32 shown = WHOLE_WARP;
    const int own = key + lane_id();
    if (mask) shown = __ballot_sync(WHOLE_WARP, own < item_end && mask[own]);
    auto before = [&](int limit) { return __funnelshift_lc(WHOLE_WARP, 0, max(limit - key, 0)); };
    UNROLL for (int r = 0; r < 2; ++r) {
      u32 seen = shown & before(end[r]);
      if (WINDOWED) seen &= ~before(begin[r]);
      seen >>= lane_id() % 4 * 2;
      UNROLL for (int i = 0; i < 16; ++i) {
        if (i / 2 % 2 == r && !(seen >> column_of(i) & 1)) strip[i] = -INFINITE;
      }
    }
  }
};

// Weights are taken against a reference score per row, `top`, which need not be the row's largest:
// it is raised only for a score that passes it by HEADROOM, in base 2. So most tiles need no
// maximum, and their sums show whether they did. Both ways give the same bits.
struct Softmax {
  float top[2] = {NO_SCORE, NO_SCORE}, sum[2] = {0.f, 0.f};

  DEVICE void weigh_strip(const Scores& scores, Weights& weights, float (&part)[4],
                          const float (&scale)[2], int strip) const {
    UNROLL for (int i = 16 * strip; i < 16 * strip + 16; i += 2) {
      float a = fast_exp2(fmaf(scores[i], scale[i / 2 % 2], -top[i / 2 % 2]));
      float b = fast_exp2(fmaf(scores[i + 1], scale[i / 2 % 2], -top[i / 2 % 2]));
      weights[i / 2] = pack(a, b);
      part[i % 4] += a, part[i % 4 + 1] += b;
    }
  }

  // For a tile that hides nothing. False if the weights came out too large to keep.
  DEVICE bool weigh_quickly(const Scores& scores, Weights& weights, float scale) {
    float part[4] = {};
    UNROLL for (int i = 0; i < STRIPS; ++i) weigh_strip(scores, weights, part, {scale, scale}, i);
    float first = part[0] + part[1], second = part[2] + part[3];
    if (__any_sync(WHOLE_WARP, fmaxf(first, second) > 1 << HEADROOM - 1)) return false;
    sum[0] += first, sum[1] += second;
    return true;
  }

  template <bool IS_FIRST>
  DEVICE void weigh(Scores& scores, Weights& weights, Outputs& outputs, const Params& p,
                    const Item& item, Sight& sight, int key) {
    float most[4] = {-INFINITE, -INFINITE, -INFINITE, -INFINITE}, part[4] = {}, shrink[2];
    const bool is_clear = IS_FIRST && sight.is_clear(key, TILE_KEYS);  // then without branches
    auto scan_strip = [&](int strip) {
      UNROLL for (int i = 0; i < 16; ++i) most[i % 4] = fmaxf(most[i % 4], scores[16 * strip + i]);
    };
    if (is_clear) {
      UNROLL for (int strip = 0; strip < STRIPS; ++strip) scan_strip(strip);
    } else {
      const Limits limits(p, item, sight.row);
      UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
        if (key + 32 * strip >= sight.end) break;
        if (!sight.is_clear(key + 32 * strip, 32)) {
          limits.hide(scores + 16 * strip, key + 32 * strip);
        }
        scan_strip(strip);
      }
    }
    UNROLL for (int r = 0; r < 2; ++r) {
      float seen = __fmul_rn(across_row(fmaxf(most[2 * r], most[2 * r + 1]), true), p.scale);
      float raised = seen - top[r] > HEADROOM ? seen : top[r];
      shrink[r] = IS_FIRST ? 1.f : fast_exp2(top[r] - raised);
      top[r] = raised;
    }
    if (!IS_FIRST && __any_sync(WHOLE_WARP, shrink[0] != 1.f || shrink[1] != 1.f)) {
      UNROLL for (int i = 0; i < OUTPUTS; ++i) outputs[i] *= shrink[i / 2 % 2];
      sum[0] *= shrink[0], sum[1] *= shrink[1];
    }
    // A fused multiply-add would keep the product's rounding error, which `top` has lost. So huge
    // rows round their scaled scores first, and their warp leaves the quick path for good.
    float scale[2] = {p.scale, p.scale};
    if (__any_sync(WHOLE_WARP, is_huge(top[0]) || is_huge(top[1]))) {
      UNROLL for (int i = 0; i < SCORES; ++i) {
        if (is_huge(top[i / 2 % 2])) scores[i] = __fmul_rn(scores[i], p.scale);
      }
      UNROLL for (int r = 0; r < 2; ++r) scale[r] = is_huge(top[r]) ? 1.f : p.scale;
      sight.clear_end = 0;
    }
    if (key + TILE_KEYS - 32 < sight.end) {
      UNROLL for (int i = 0; i < STRIPS; ++i) weigh_strip(scores, weights, part, scale, i);
    } else {
      UNROLL for (int i = 0; i < SCORES / 2; ++i) weights[i] = 0;
      UNROLL for (int strip = 0; strip < STRIPS - 1; ++strip) {
        if (key + 32 * strip >= sight.end) break;
        weigh_strip(scores, weights, part, scale, strip);
      }
    }
    sum[0] += part[0] + part[1], sum[1] += part[2] + part[3];
  }

  // Leaves the row's log-sum-exp, in base 2, in `top`, and its outputs' factor in `sum`.
  DEVICE void finish(int r, float sink) {
    float total = sum[r], kept = 1.f;
    if (SINKS) {
      float raised = fmaxf(top[r], sink);
      kept = fast_exp2(top[r] - raised);
      total = total * kept + fast_exp2(sink - raised);
      top[r] = raised;
    }
    top[r] += __log2f(total);
    sum[r] = total == 0.f ? 0.f : __fdividef(kept, total);
  }
};

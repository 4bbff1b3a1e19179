// One warp's attention of up to 16 rows over its keys of a sequence, with mma.sync. The kernel
// brings each tile of K and V into shared memory, in its own way.
#pragma once

#include "common/score_mod.cuh"
#include "common/stream_k.cuh"

template <class T>
struct WarpAttention {
  static constexpr int KEYS = T::WARP_KEYS, PANEL_BYTES = KEYS * 128;
  static constexpr int SCORES = KEYS / 2, OUT_REGISTERS = (T::VALUE_HEAD_SIZE + 15) / 16 * 8;

  uint4 q[T::QK_MMAS];
  float scores[SCORES], out[OUT_REGISTERS];
  OnlineSoftmax<T> softmax;

  DEVICE void load_q(const Params& p, const KvIterator<T>& at) {
    const u32* rows[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      u32 row = min(lane_id() / 4 + 8 * r, at.tokens * T::GROUP - 1);
      u32 token = min(at.sequence.first_token + row / T::GROUP, (u32)p.num_tokens - 1);
      const u16* from = p.q + token * p.q_token_stride +
                        (blockIdx.x * T::GROUP + row % T::GROUP) * p.q_head_stride;
      rows[r] = (const u32*)from + lane_id() % 4;
    }
    auto pair = [&](int r, int chunk) { return 8 * chunk < T::HEAD_SIZE ? rows[r][4 * chunk] : 0; };
    UNROLL for (int i = 0; i < T::QK_MMAS; ++i) {
      q[i] = {pair(0, 2 * i), pair(1, 2 * i), pair(0, 2 * i + 1), pair(1, 2 * i + 1)};
    }
  }

  DEVICE void reset() {
    UNROLL for (int i = 0; i < OUT_REGISTERS; ++i) out[i] = 0.f;
    softmax = {};
  }

  DEVICE void compute_qk(u32 k_tile) {
    const u32 lane = lane_id();
    UNROLL for (int i = 0; i < SCORES; ++i) scores[i] = 0.f;
    UNROLL for (int i = 0; i < T::QK_MMAS; ++i) {
      UNROLL for (int key = 0; key < KEYS; key += 16) {
        u32 row = key + lane / 16 * 8 + lane % 8, chunk = 2 * i + lane / 8 % 2;
        uint4 k = ldmatrix<false>(swizzled(k_tile, PANEL_BYTES, row, chunk));
        mma<T>(scores + key / 2, q[i], k.x, k.y), mma<T>(scores + key / 2 + 4, q[i], k.z, k.w);
      }
    }
  }

  // Turns the scores into masked logits. Returns whether the tile needed the mask.
  DEVICE bool compute_logits(const Params& p, const KvIterator<T>& at) {
    const QueryRows<T> rows = {(int)blockIdx.x, at.position(), (u32)lane_id() / 4};
    const KeyRange keys = {0, at.sequence.kv_len};
    apply_score_mod(p, scores, rows, at.key);
    UNROLL for (int i = 0; i < SCORES; ++i) scores[i] = __fmul_rn(scores[i], p.scale);
    const GivenMask tree = {T::MASKED && p.optional.mask ? at.position() : NO_KEY};
    const QueryTile queries = at.queries();
    KeyRange unmasked = visible_to_all<T>(p, keys, queries, 0, at.tokens - 1);
    unmasked.end = min(unmasked.end, tree.first_key);
    if (covers<T>(unmasked, at.key, KEYS)) return false;
    Mask<T>(p, keys, queries, rows, tree).template apply<KEYS>(scores, at.key);
    return true;
  }

  // A probability of zero would not hide a NaN, so the values that no row sees must be zeros.
  DEVICE void clear_unseen_values(const KvIterator<T>& at, u32 v_tile) const {
    UNROLL for (int i = 0; i < KEYS / 4; ++i) {
      const int key = at.key + 4 * i + lane_id() / 8;
      if (key < at.sequence.kv_len && (!T::WINDOWED || key >= at.key_begin)) continue;
      UNROLL for (int panel = 0; panel < T::V_PANELS; ++panel) {
        smem_clear_16_bytes(v_tile + panel * PANEL_BYTES + (32 * i + lane_id()) * 16);
      }
    }
  }

  DEVICE void update_softmax() {
    float largest[2] = {-INF, -INF}, factor[2];
    UNROLL for (int i = 0; i < SCORES; ++i) {
      largest[row_of(i)] = fmaxf(largest[row_of(i)], scores[i]);
    }
    if (softmax.must_raise(largest)) {
      UNROLL for (int r = 0; r < 2; ++r) {
        factor[r] = softmax.raise_max(r, row_reduce_max(largest[r]));
      }
      softmax.rescale(out, factor);
    }
    UNROLL for (int i = 0; i < SCORES; ++i) {
      scores[i] = softmax.probability(row_of(i), scores[i]);
      softmax.row_sum[row_of(i)] += scores[i];
    }
  }

  DEVICE void accumulate_pv(u32 v_tile) {
    const u32 lane = lane_id();
    UNROLL for (int key = 0; key < KEYS; key += 16) {
      const float* s = scores + key / 2;
      const uint4 probs = {pack<T>(s[0], s[1]), pack<T>(s[2], s[3]), pack<T>(s[4], s[5]),
                           pack<T>(s[6], s[7])};
      UNROLL for (int i = 0; i < OUT_REGISTERS; i += 8) {
        uint4 v = ldmatrix<true>(swizzled(v_tile, PANEL_BYTES, key + lane % 16, i / 4 + lane / 16));
        mma<T>(out + i, probs, v.x, v.y), mma<T>(out + i + 4, probs, v.z, v.w);
      }
    }
  }

  DEVICE void store(DecodePartial<T>& partial, u32 rows) {
    UNROLL for (int r = 0; r < 2; ++r) {
      softmax.reduce_sum(r);
      const u32 row = lane_id() / 4 + 8 * r, pair = lane_id() % 4;
      if (row >= rows) continue;
      if (pair == 0) partial.rows[row].stats = {softmax.row_max[r], softmax.row_sum[r]};
      UNROLL for (int i = 0; i < OUT_REGISTERS; i += 4) {
        ((float2*)partial.rows[row].out)[i + pair] = {out[i + 2 * r], out[i + 2 * r + 1]};
      }
    }
  }
};

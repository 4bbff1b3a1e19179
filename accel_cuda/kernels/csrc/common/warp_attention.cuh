// One warp's attention of up to 16 rows over its keys of a sequence, with mma.sync. The kernel
// brings each tile of K and V into shared memory, in its own way.
//
// An 8-bit tile is read as if its elements were pairs, and widened in registers. A lane then holds
// four adjacent columns of each 16, so Q's columns and the output's are permuted to match.
#pragma once

#include "common/eight_bits.cuh"
#include "common/score_mod.cuh"
#include "common/stream_k.cuh"

template <class T>
struct WarpAttention {
  using Operand = typename T::Operand;
  static constexpr int KEYS = T::WARP_KEYS, SCORES = KEYS / 2, OUT_REGISTERS = 8 * T::OUT_STEPS;
  static constexpr int STEPS_PER_LOAD = T::QUANTIZED ? 2 : 1;

  u32 q[T::Q_STEPS][4];
  float scores[SCORES], out[OUT_REGISTERS];
  OnlineSoftmax<T> softmax;
  float key_scale, value_scale, score_scale[2];  // if the cache is quantised

  DEVICE void load_scales(const Params& p) {
    if constexpr (T::QUANTIZED) {
      key_scale = key_scale_of(p, kv_head_of<T>(p));
      value_scale = value_scale_of(p, kv_head_of<T>(p));
    }
  }

  DEVICE void load_q(const Params& p, const KvIterator<T>& at) {
    UNROLL for (int r = 0; r < 2; ++r) {
      const u32 row = first_row_of<T>(p) + min(lane_id() / 4 + 8 * r * !T::FOLDED, at.rows(p) - 1);
      const u32 token = min(at.sequence.first_token + row / T::GROUP, (u32)p.num_tokens - 1);
      const u16* from = p.q + token * p.q_token_stride +
                        (kv_head_of<T>(p) * T::GROUP + row % T::GROUP) * p.q_head_stride;
      UNROLL for (int i = 0; i < T::Q_STEPS; ++i) {
        const int step = i + r * T::FOLDED * T::Q_STEPS;
        uint2 pairs = {};
        if (T::QUANTIZED) {
          if (step < T::K_STEPS) pairs = ((const uint2*)from + lane_id() % 4)[4 * step];
        } else {
          const u32* own = (const u32*)from + lane_id() % 4 + 8 * step;
          if (step < T::K_STEPS) pairs.x = own[0];
          if (16 * step + 8 < T::HEAD_SIZE) pairs.y = own[4];
        }
        q[i][r] = pairs.x, q[i][r + 2] = pairs.y;
      }
    }
  }

  // The power of two by which a row of bf16 is divided to become fp16. That keeps every bit of any
  // element above 2^-31 of the row's largest.
  DEVICE float fp16_unit(int r) const {
    u32 sizes = 0;
    UNROLL for (int i = 0; i < 2 * T::Q_STEPS; ++i) {
      asm("max.bf16x2 %0, %0, %1;" : "+r"(sizes) : "r"(q[i / 2][r + i % 2 * 2] & 0x7fff7fff));
    }
    const float largest = fmaxf(fmaxf(bf16_to_float(sizes), bf16_to_float(sizes >> 16)), 0x1p-100f);
    return __uint_as_float((__float_as_uint(row_reduce_max(largest)) & 0x7f800000) - (14 << 23));
  }

  // Call it after `load_q`, and as late as possible, since it may wait for those loads.
  DEVICE void begin_sequence(PartialRow<T>* partial) {
    static_assert(T::STASHED_STEPS * 512 <= T::PARTIAL_ROWS * sizeof(PartialRow<T>));
    constexpr bool CONVERTS_Q = T::BF16 && !Operand::BF16;
    float factor[2];
    UNROLL for (int r = 0; r < 2 * T::QUANTIZED; ++r) {
      const float unit = CONVERTS_Q ? fp16_unit(r) : 1.f;
      factor[r] = __uint_as_float((254 << 23) - __float_as_uint(unit));  // its inverse
      score_scale[r] = key_scale * WIDENED_UNIT<T> * unit;
    }
    UNROLL for (int i = 0; i < T::Q_STEPS; ++i) {
      UNROLL for (int j = 0; j < 4 * CONVERTS_Q; ++j) {
        q[i][j] = pack<Operand>(bf16_to_float(q[i][j]) * factor[j % 2],
                                bf16_to_float(q[i][j] >> 16) * factor[j % 2]);
      }
      if (i >= T::STASHED_STEPS) continue;
      ((uint4*)partial)[32 * i + lane_id()] = {q[i][0], q[i][1], q[i][2], q[i][3]};
      q[i][0] = q[i][1] = q[i][2] = q[i][3] = 0;  // or the compiler would keep them
    }
    UNROLL for (int i = 0; i < OUT_REGISTERS; ++i) out[i] = 0.f;
    softmax = {};
  }

  DEVICE void compute_qk(u32 k_tile, const PartialRow<T>* partial) {
    const u32 lane = lane_id(), stash = smem_address(partial) + 16 * lane;
    float sums[1 + T::FOLDED][SCORES] = {};
    auto q_at = [&](int i) -> uint4 {
      if (i < T::STASHED_STEPS) return smem_load_16_bytes(stash + 512 * i);
      return i < T::Q_STEPS ? uint4{q[i][0], q[i][1], q[i][2], q[i][3]} : uint4{};
    };
    auto widened = [](u32 first, u32 second) -> uint4 {
      return {widen<T, 0, 1>(first), widen<T, 2, 3>(first), widen<T, 0, 1>(second),
              widen<T, 2, 3>(second)};
    };
    UNROLL for (int i = 0; i < T::Q_STEPS; i += STEPS_PER_LOAD) {
      const uint4 first = q_at(i), second = T::QUANTIZED ? q_at(i + 1) : first;
      UNROLL for (int n = 0; n < (1 + T::FOLDED) * KEYS; n += 16) {
        const int half = n / KEYS, key = n % KEYS, step = i + half * T::Q_STEPS;
        if (step >= T::K_STEPS) break;
        u32 row = key + lane / 16 * 8 + lane % 8, chunk = step * T::CACHE_BYTES + lane / 8 % 2;
        const uint4 k = ldmatrix<false>(swizzled(k_tile, T::PANEL_BYTES, row, chunk));
        float* sum = sums[half] + key / 2;
        if constexpr (T::QUANTIZED) {
          mma_16(sum, first, widened(k.x, k.z));
          if (step + 1 < T::K_STEPS) mma_16(sum, second, widened(k.y, k.w));
        } else {
          mma_16(sum, first, k);
        }
      }
    }
    auto scaled = [&](int half, int i) {
      return T::QUANTIZED ? sums[half][i] * score_scale[row_of(i)] : sums[half][i];
    };
    UNROLL for (int i = 0; i < SCORES; ++i) {
      scores[i] = T::FOLDED ? scaled(0, i & ~2) + scaled(T::FOLDED, i | 2) : scaled(0, i);
    }
  }

  // Turns the scores into masked logits. Returns whether the tile needed the mask.
  DEVICE bool compute_logits(const Params& p, const KvIterator<T>& at) {
    const QueryRows<T> rows = {(int)kv_head_of<T>(p), at.position(),
                               first_row_of<T>(p) + lane_id() / 4};
    const KeyRange keys = {0, at.sequence.kv_len};
    apply_score_mod(p, scores, rows, at.key);
    UNROLL for (int i = 0; i < SCORES; ++i) scores[i] = __fmul_rn(scores[i], p.scale);
    const GivenMask tree = {T::MASKED && p.optional.mask ? at.position() : NO_KEY};
    const QueryTile queries = at.queries();
    KeyRange unmasked = visible_to_all<T>(p, keys, queries, 0, at.tokens - 1);
    unmasked.end = min(unmasked.end, tree.first_key);
    const bool is_masked = !covers<T>(unmasked, at.key, KEYS);
    if (is_masked) Mask<T>(p, keys, queries, rows, tree).template apply<KEYS>(scores, at.key);
    UNROLL for (int i = 0; i < SCORES; ++i) scores[i] = scores[T::FOLDED ? i & ~2 : i];
    return is_masked;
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
    auto widened = [](u32 first, u32 second) -> uint4 {  // the even columns, then the odd ones
      return {widen<T, 0, 2>(first), widen<T, 0, 2>(second), widen<T, 1, 3>(first),
              widen<T, 1, 3>(second)};
    };
    UNROLL for (int key = 0; key < KEYS; key += 16) {
      const float* s = scores + key / 2;
      const uint4 all = {pack<Operand>(s[0], s[1]), pack<Operand>(s[2], s[3]),
                         pack<Operand>(s[4], s[5]), pack<Operand>(s[6], s[7])};
      const uint4 upper = {all.x, 0, all.z, 0}, lower = {0, all.x, 0, all.z};
      auto multiply = [&](int step, uint4 v) {
        const uint4 probs = !T::FOLDED ? all : step < T::OUT_STEPS ? upper : lower;
        if (step < T::V_STEPS) mma_16(out + step % T::OUT_STEPS * 8, probs, v);
      };
      UNROLL for (int step = 0; step < T::V_STEPS; step += STEPS_PER_LOAD) {
        const u32 chunk = step * T::CACHE_BYTES + lane / 16;
        const uint4 v = ldmatrix<true>(swizzled(v_tile, T::PANEL_BYTES, key + lane % 16, chunk));
        if constexpr (T::QUANTIZED) {
          multiply(step, widened(v.x, v.y)), multiply(step + 1, widened(v.z, v.w));
        } else {
          multiply(step, v);
        }
      }
    }
  }

  // Stores up to PARTIAL_ROWS rows from FIRST on, of the `rows` that there are.
  template <int FIRST>
  DEVICE void store(PartialRow<T>* partial, u32 rows) {
    UNROLL for (int r = 0; r < 2; ++r) {
      const int first_row = 8 * r * !T::FOLDED, first_step = r * T::FOLDED * T::OUT_STEPS;
      if (first_row < FIRST || first_row >= FIRST + T::PARTIAL_ROWS) continue;
      softmax.reduce_sum(r);
      const u32 row = first_row + lane_id() / 4, lane = lane_id() % 4;
      if (row >= rows) continue;
      PartialRow<T>& to = partial[row - FIRST];
      if (lane == 0 && !first_step) to.stats = {softmax.row_max[r], softmax.row_sum[r], 0.f, 0.f};
      UNROLL for (int i = 0; i < T::OUT_STEPS; ++i) {
        if (first_step + i == T::V_STEPS) break;
        const float* x = out + 8 * i + 2 * r;
        float4* quads = to.out + 4 * (first_step + i);
        if constexpr (T::QUANTIZED) {
          const float scale = value_scale * WIDENED_UNIT<T>;
          quads[lane] = {x[0] * scale, x[4] * scale, x[1] * scale, x[5] * scale};
        } else {
          ((float2*)quads)[lane] = {x[0], x[1]}, ((float2*)quads)[lane + 4] = {x[4], x[5]};
        }
      }
    }
  }

  // Adds the product of two 16 x 16 matrices to the eight registers at `d`.
  static DEVICE void mma_16(float* d, uint4 a, uint4 b) {
    mma<Operand>(d, a, b.x, b.y), mma<Operand>(d + 4, a, b.z, b.w);
  }
};

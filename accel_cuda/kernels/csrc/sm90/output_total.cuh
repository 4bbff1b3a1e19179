// The second level of an fp8 output's sum. The fp8 WGMMA keeps 14 bits of its sums, which would
// lose a long row's small terms. So from time to time, the output moves to a float32 total in
// shared memory, which is combined as split-KV's partials are.
#pragma once

#include "common/softmax.cuh"
#include "sm90/traits.cuh"

template <class T>
struct OutputTotal {
  static constexpr int KV_TILES = 32;  // between two moves
  static constexpr int CHUNKS = T::OUT_REGISTERS / 4;
  using Output = float[T::OUT_REGISTERS];

  const u32 memory, warp;  // counted among the consumers

  // A warp's chunks lie as its rows of a Q tile do, so that its output can leave through them.
  DEVICE u32 warp_rows() const { return memory + warp * 16 * 128; }
  DEVICE u32 chunk(int i) const {
    return warp_rows() + i / 4 * T::Q_PANEL_BYTES + i % 4 * 512 + lane_id() * 16;
  }
  DEVICE u32 stats() const {
    return memory + CHUNKS / 4 * T::Q_PANEL_BYTES + warp * 512 + lane_id() * 16;
  }

  DEVICE void add_to(Output& out, OnlineSoftmax<T>& softmax) const {
    const float4 total = load(stats());
    const float row_max[] = {total.x, total.y}, row_sum[] = {total.z, total.w};
    float own[2], other[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      const float raised = fmaxf(softmax.row_max[r], row_max[r]);
      own[r] = fast_exp2(softmax.row_max[r] - raised), other[r] = fast_exp2(row_max[r] - raised);
      softmax.row_max[r] = raised;
      softmax.row_sum[r] = softmax.row_sum[r] * own[r] + row_sum[r] * other[r];
    }
    UNROLL for (int i = 0; i < CHUNKS; ++i) {
      const float4 quad = load(chunk(i));
      const float four[] = {quad.x, quad.y, quad.z, quad.w};
      UNROLL for (int j = 0; j < 4; ++j) {
        out[4 * i + j] = out[4 * i + j] * own[row_of(j)] + four[j] * other[row_of(j)];
      }
    }
  }

  DEVICE void store(const Output& out, const OnlineSoftmax<T>& softmax) const {
    auto &row_max = softmax.row_max, &row_sum = softmax.row_sum;
    store(stats(), {row_max[0], row_max[1], row_sum[0], row_sum[1]});
    UNROLL for (int i = 0; i < CHUNKS; ++i) {
      store(chunk(i), {out[4 * i], out[4 * i + 1], out[4 * i + 2], out[4 * i + 3]});
    }
  }

  static DEVICE float4 load(u32 from) {
    return __builtin_bit_cast(float4, smem_load_16_bytes(from));
  }
  static DEVICE void store(u32 to, float4 x) {
    smem_store_16_bytes(to, __builtin_bit_cast(uint4, x));
  }
};

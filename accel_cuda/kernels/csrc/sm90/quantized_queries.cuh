// A warp's 16 queries in 8 bits, as WGMMA takes them from registers. Each row has its own scale.
#pragma once

#include "common/layout.cuh"
#include "sm90/bytes.cuh"

template <class T>
struct QuantizedQueries {
  static constexpr int STEPS = (T::HEAD_SIZE + 31) / 32;  // each WGMMA takes 32 columns

  u32 fragments[4 * STEPS];
  float scale[2];

  // Reads the thread's row `r` from the Q tile. `adjust(quad, column)` may change four elements.
  template <class Adjust>
  DEVICE void load(u32 q_tile, u32 first_row, int r, Adjust adjust) {
    const u32 lane = (u32)lane_id() % 4;
    float4 quads[2 * STEPS];
    Magnitude largest;
    UNROLL for (int i = 0; i < 2 * STEPS; ++i) {
      const u32 from = swizzled(q_tile, T::Q_PANEL_BYTES, first_row + 8 * r, 2 * i + lane / 2);
      u32 low, high;
      asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                   : "=r"(low), "=r"(high)
                   : "r"(from + lane % 2 * 8)
                   : "memory");
      float4& x = quads[i];
      x = {to_float<T>(low), to_float<T>(low >> 16), to_float<T>(high), to_float<T>(high >> 16)};
      adjust(x, 16 * i + 4 * lane);
      largest.add(x.x), largest.add(x.y), largest.add(x.z), largest.add(x.w);
    }
    largest.reduce<4>();
    scale[r] = largest.value * (1.f / (T::FP8_PV ? INT8_MAX_VALUE : FP8_MAX));
    const float factor = __fdividef(1.f, scale[r]);
    UNROLL for (int i = 0; i < 2 * STEPS; ++i) {
      const float4 x = quads[i];
      constexpr auto round = T::FP8_PV ? pack_int8 : pack_fp8;
      fragments[2 * i + r] = round(x.x * factor, x.y * factor, x.z * factor, x.w * factor);
    }
  }

  // Puts the fragments in the place of the rows that they came from, to free their registers.
  DEVICE void store(u32 q_tile, u32 first_row) const {
    UNROLL for (int i = 0; i < 4 * STEPS; ++i) {
      const u32 to = swizzled(q_tile, T::Q_PANEL_BYTES, first_row + i % 2 * 8, i / 2);
      asm volatile("st.shared.b32 [%0], %1;" ::"r"(to + (u32)lane_id() % 4 * 4), "r"(fragments[i])
                   : "memory");
    }
  }
};

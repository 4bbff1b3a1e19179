// Converts queries for keys of another type. Each row gets a scale of its own.
#pragma once

#include "common/layout.cuh"
#include "sm90/bytes.cuh"
#include "sm90/traits.cuh"

// A thread's part of one row of the Q tile: four of every 16 columns, as an 8-bit WGMMA takes them.
// Each conversion returns what its result must be multiplied by.
template <class T>
struct QueryPart {
  static constexpr int STEPS = (T::HEAD_SIZE + 31) / 32, SIZE = 8 * STEPS;

  const u32 q_tile, row;
  float x[SIZE];

  DEVICE QueryPart(u32 q_tile, u32 row) : q_tile(q_tile), row(row) {
    UNROLL for (int i = 0; i < SIZE; i += 4) {
      u32 pairs[2];
      asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
                   : "=r"(pairs[0]), "=r"(pairs[1])
                   : "r"(address(i, 2))
                   : "memory");
      UNROLL for (int j = 0; j < 4; ++j) x[i + j] = to_float<T>(pairs[j / 2] >> j % 2 * 16);
    }
  }

  static DEVICE u32 column(int i) { return i / 4 * 16 + (u32)lane_id() % 4 * 4 + i % 4; }
  DEVICE u32 address(int i, int element_bytes) const {
    const u32 byte = column(i) * element_bytes;
    return swizzled(q_tile, T::Q_PANEL_BYTES, row, byte / 16) + byte % 16;
  }

  DEVICE float largest() const {
    Magnitude largest;
    UNROLL for (float element : x) largest.add(element);
    largest.reduce<4>();
    return largest.value;
  }

  DEVICE float divide_by(float scale) {
    const float factor = __fdividef(1.f, scale);
    UNROLL for (float& element : x) element *= factor;
    return scale;
  }

  // Every other word of `fragments` is of this row.
  DEVICE float to_int8(u32* fragments) {
    const float scale = divide_by(largest() * (1 / INT8_MAX_VALUE));
    UNROLL for (int i = 0; i < SIZE; i += 4) {
      fragments[i / 2] = pack_int8(x[i], x[i + 1], x[i + 2], x[i + 3]);
    }
    return scale;
  }

  // With a power of two as the scale, no bit of bf16 is lost.
  DEVICE float store_as_fp16() {
    const float scale = divide_by(power_of_two_below(largest()) * 0x1p-14f);
    UNROLL for (int i = 0; i < SIZE; i += 4) {
      asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address(i, 2)),
                   "r"(pack<Half>(x[i], x[i + 1])), "r"(pack<Half>(x[i + 2], x[i + 3]))
                   : "memory");
    }
    return scale;
  }

  // An element that stands out would cause most of the error, so the scale makes it exact. Any
  // other row is rounded as a plain cast would.
  DEVICE float store_as_fp8() {
    float squares = 0.f;
    UNROLL for (float element : x) squares += element * element;
    const float most = largest();
    const bool stands_out = most * most * T::HEAD_SIZE > 16 * row_reduce_sum(squares);
    const float scale = divide_by(stands_out ? most / FP8_MAX : power_of_two_below(most) * 0x1p-7f);
    UNROLL for (int i = 0; i < SIZE; i += 4) {
      asm volatile("st.shared.b32 [%0], %1;" ::"r"(address(i, 1)),
                   "r"(pack_fp8(x[i], x[i + 1], x[i + 2], x[i + 3]))
                   : "memory");
    }
    return scale;
  }

  static DEVICE float power_of_two_below(float x) {
    return __uint_as_float(__float_as_uint(x) & 0x7f800000);
  }
};

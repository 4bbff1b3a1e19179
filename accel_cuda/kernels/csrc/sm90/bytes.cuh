// Rounds floats to 8 bits, to nearest and saturating.
#pragma once

#include "common/ptx.cuh"

constexpr float FP8_MAX = 448.f, INT8_MAX_VALUE = 127.f;

DEVICE u32 pack_fp8(float a, float b, float c, float d) {
  u32 bytes;
  asm("{.reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high};}"
      : "=r"(bytes)
      : "f"(a), "f"(b), "f"(c), "f"(d));
  return bytes;
}

DEVICE u32 pack_int8(float a, float b, float c, float d) {
  u32 bytes;
  asm("cvt.pack.sat.s8.s32.b32 %0, %4, %3, 0; cvt.pack.sat.s8.s32.b32 %0, %2, %1, %0;"
      : "=&r"(bytes)
      : "r"(__float2int_rn(a)), "r"(__float2int_rn(b)), "r"(__float2int_rn(c)),
        "r"(__float2int_rn(d)));
  return bytes;
}

// The largest magnitude of some floats. It is never zero, so that a scale can follow from it. It
// keeps NaN, which int8 would hide.
struct Magnitude {
  float value = 1e-12f;

  DEVICE void add(float x) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(fabsf(x))); }

  // Over groups of this many neighbouring lanes.
  template <int LANES>
  DEVICE void reduce() {
    UNROLL for (int i = 1; i < LANES; i *= 2) add(__shfl_xor_sync(FULL_WARP, value, i));
  }
};

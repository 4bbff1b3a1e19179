// To and from the elements of an 8-bit cache: fp8 (e4m3) or int8. No card needs an fp8 instruction.
#pragma once

#include "common/ptx.cuh"

DEVICE u32 fma_f16x2(u32 a, u32 b, u32 c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// What the results of `widen` must be multiplied by.
template <class T>
constexpr float WIDENED_UNIT = T::INT8_CACHE || T::CONVERTS_FP8 ? 1.f : 256.f;

// Two of a word's four elements, as a pair of fp16. It is exact.
template <class T, int LOW, int HIGH>
DEVICE u32 widen(u32 word) {
  u32 pair;
  if constexpr (T::INT8_CACHE) {  // 0x64 and then the byte x + 128 is the number 1152 + x
    pair = __byte_perm(word ^ 0x80808080, 0x64, 0x4040 | HIGH << 8 | LOW);
    asm("sub.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x64806480));
  } else if constexpr (T::CONVERTS_FP8) {
    if (HIGH != LOW + 1) word = __byte_perm(word, 0, 0x3120);
    u16 halves[2];  // after a shift, the assembler would not fold the choice into the conversion
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(halves[LOW > 0]));
  } else {  // each byte is sign-extended, and moved to where fp16 has those fields
    constexpr int SELECTOR = 0x8080 | HIGH * 0x1100 | LOW * 0x11;
    asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "n"(SELECTOR));
    pair = pair << 7 & 0xbf80bf80;
    // That makes 1.875 of NaN. It alone overflows when multiplied by 36000, and is NaN again.
    pair = fma_f16x2(fma_f16x2(pair, 0x78657865, 0), 0, pair);
  }
  return pair;
}

// These round to nearest, with ties to even, and saturate.
DEVICE u32 round_to_fp8(float x) {
  const float size = fminf(fabsf(x), 448.f);
  const u32 bits = __float_as_uint(size);
  const u32 normal = (bits - (120 << 23) + 0x7ffff + (bits >> 20 & 1)) >> 20;
  const u32 subnormal = __float_as_uint(size + 0x1p14f) & 15;  // the sum's last bit is 2^-9
  return (x != x ? 0x7f : size < 0x1p-6f ? subnormal : normal) | (__float_as_uint(x) >> 24 & 0x80);
}

template <class Real>
DEVICE u32 round_to_int8(Real x) {
  return x != x ? 0 : (int)rint(fmin(fmax(x, (Real)-128), (Real)127)) & 0xff;
}

// Widens an 8-bit cache's numbers to the kernel's element type, exactly.
#pragma once

#include "common/ptx.cuh"

DEVICE void smem_store_16_bytes(u32 to, uint4 x) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(x.x), "r"(x.y), "r"(x.z),
               "r"(x.w)
               : "memory");
}

template <class T>
DEVICE u32 widen_2(u16 pair) {
  if constexpr (T::INT8_CACHE) return pack<T>((signed char)pair, (signed char)(pair >> 8));
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  if constexpr (!T::BF16) return halves;
  float low, high;
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
      : "=f"(low), "=f"(high)
      : "r"(halves));
  return __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
}

template <class T>
DEVICE uint4 widen_8(u32 x, u32 y) {
  return {widen_2<T>(x), widen_2<T>(x >> 16), widen_2<T>(y), widen_2<T>(y >> 16)};
}

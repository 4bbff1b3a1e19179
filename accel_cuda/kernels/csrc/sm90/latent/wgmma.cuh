// The latent kernel's two products, on tiles that lie in bands.
#pragma once

#include "sm90/latent/storage.cuh"
#include "sm90/wgmma.cuh"

DEVICE u64 band_descriptor(u32 stage, int offset) {
  const u32 low = stage / 16 + (offset / 16 + (PANEL_BYTES / 16 << 16));
  return (u64)(BAND_BYTES / 16 | 1u << 30) << 32 | low;
}

// d = a b^T, or d += a b^T, with `a` in four registers.
template <class T, bool ACCUMULATE>
DEVICE void wgmma_scores(float (&d)[32], uint4 a, u64 b) {
#define OPERANDS "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b)
  if constexpr (ACCUMULATE) {
    WGMMA(64, 32, "+f", "{%32, %33, %34, %35}, %36, 1, 1, 1, 0", OPERANDS);
  } else {
    WGMMA(64, 32, "=f", "{%32, %33, %34, %35}, %36, 0, 1, 1, 0", OPERANDS);
  }
#undef OPERANDS
}

// d += a b, with both operands in shared memory.
template <class T>
DEVICE void wgmma_values(float (&d)[128], u64 a, u64 b) {
  WGMMA(256, 128, "+f", "%128, %129, 1, 1, 1, 0, 1", "l"(a), "l"(b));
}

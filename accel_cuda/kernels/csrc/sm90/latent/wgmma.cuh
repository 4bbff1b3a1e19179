// The latent kernel's two products, on tiles that lie in bands.
#pragma once

#include "sm90/latent/storage.cuh"
#include "sm90/wgmma.cuh"

DEVICE u64 band_descriptor(u32 stage, int offset) {
  const u32 low = stage / 16 + (offset / 16 + (PANEL_BYTES / 16 << 16));
  return (u64)(BAND_BYTES / 16 | 1u << 30) << 32 | low;
}

// Sixteen columns alone, with the 32-byte swizzle.
DEVICE u32 in_strip(u32 strip, u32 row, u32 chunk) { return strip + row * 32 + (chunk ^ row / 4 % 2) * 16; }
DEVICE u64 strip_descriptor(u32 strip) { return (u64)(256 / 16 | 3u << 30) << 32 | (strip / 16 + (1 << 16)); }

// d += a b^T, with `a` in four registers.
template <class T>
DEVICE void wgmma_scores(float (&d)[32], uint4 a, u64 b) {
  WGMMA(64, 32, "+f", "{%32, %33, %34, %35}, %36, 1, 1, 1, 0", "r"(a.x), "r"(a.y), "r"(a.z),
        "r"(a.w), "l"(b));
}

// d += a b, with both operands in shared memory.
template <class T>
DEVICE void wgmma_values(float (&d)[128], u64 a, u64 b) {
  WGMMA(256, 128, "+f", "%128, %129, 1, 1, 1, 0, 1", "l"(a), "l"(b));
}

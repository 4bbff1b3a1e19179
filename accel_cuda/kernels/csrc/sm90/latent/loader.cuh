// Copies a warp's band into a stage, by TMA or row by row, and widens an 8-bit cache's numbers.
#pragma once

#include "common/eight_bits.cuh"
#include "sm90/latent/bands.cuh"

// Eight elements of the cache in the kernel's element type, which holds each exactly.
template <class T>
DEVICE uint4 widen_chunk(u32 low, u32 high) {
  static_assert(WIDENED_UNIT<T> == 1.f);
  auto convert = [](u32 halves) {
    if (!T::BF16) return halves;
    const float first = fp16_to_float(halves), second = fp16_to_float(halves >> 16);
    return __byte_perm(__float_as_uint(first), __float_as_uint(second), 0x7632);
  };
  return {convert(widen<T, 0, 1>(low)), convert(widen<T, 2, 3>(low)),
          convert(widen<T, 0, 1>(high)), convert(widen<T, 2, 3>(high))};
}

template <class T>
struct BandLoader {
  const LatentParams& p;
  LatentStorage& shared;
  const u32 band;
  bool must_widen = false;  // the stage that was loaded last

  DEVICE u32 band_in(int stage) const { return shared.stage_address(stage) + band * BAND_BYTES; }

  // The lane's chunk of each panel of a row.
  DEVICE static void copy_chunks(u32 to, u64 row, u32 chunk, int panel_bytes) {
    UNROLL for (int panel = 0; panel < T::K_PANELS; ++panel) {
      const char* from = (const char*)row + 16 * chunk + panel * panel_bytes;
      cp_async_line<false>(to + panel * PANEL_BYTES, from, row);
    }
  }

  // Sixteen narrow elements wait in the first of the two chunks that they will become.
  DEVICE u32 narrow_chunk(int stage) const {
    return swizzled(band_in(stage), 0, threadIdx.x % 32 / 4, threadIdx.x % 4 * 2);
  }

  DEVICE void widen_in_place(int stage) const {
    const u32 first = narrow_chunk(stage), second = first ^ 16;
    UNROLL for (int panel = 0; panel < T::K_PANELS; ++panel) {
      const uint4 x = smem_load_16_bytes(first + panel * PANEL_BYTES);
      smem_store(first + panel * PANEL_BYTES, widen_chunk<T>(x.x, x.y));
      smem_store(second + panel * PANEL_BYTES, widen_chunk<T>(x.z, x.w));
    }
  }

  // Narrow rows are widened once the next load has started.
  DEVICE void load(const Band& band, int stage) {
    Barrier& full = shared.full[stage];
    const u32 lane = threadIdx.x % 32;
    if (T::USES_TMA && band.kind == Band::BOX) {
      if (lane == 0) {
        full.arrive_expect_tx(T::K_PANELS * PANEL_BYTES);
        tma_load_band(band_in(stage), band.is_values ? p.v_map : p.k_map, full, band.from[1],
                      kv_head_of_cta<T>(), band.from[0], band.is_read_once);
      }
    } else if (band.kind == Band::ROWS) {
      UNROLL for (int i = 0; i < 2; ++i) {
        const u32 to = swizzled(band_in(stage), 0, lane / 8 + 4 * i, lane % 8);
        copy_chunks(to, band.from[i], lane % 8, 128);
      }
      full.expect_cp_async();
      full.arrive_as_warp();
    }
    if constexpr (T::NARROW) {
      const bool is_narrow = band.kind == Band::NARROW_ROWS;
      if (is_narrow) copy_chunks(narrow_chunk(stage), band.from[0], lane % 4, 64);
      cp_async_commit();
      if (must_widen) {
        const int previous = stage ? stage - 1 : STAGES - 1;
        cp_async_wait<1>();
        widen_in_place(previous);
        shared.full[previous].arrive_as_warp();
      }
      must_widen = is_narrow;
    }
  }
};

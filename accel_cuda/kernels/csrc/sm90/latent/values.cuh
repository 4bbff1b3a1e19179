// The two value warpgroups. Each adds P V to half of the output's columns. They are the last to read
// a stage, so they also refill it.
#pragma once

#include "sm90/latent/loader.cuh"
#include "sm90/latent/wgmma.cuh"

// Lane i of each four gets `x[i]` of all four.
DEVICE void transpose_in_quad(u32 (&x)[4]) {
  UNROLL for (int bit = 1; bit <= 2; ++bit) {
    const bool is_upper = lane_id() & bit;
    UNROLL for (int i = 0; i < 4; ++i) {
      if (i & bit) continue;
      const u32 taken = __shfl_xor_sync(FULL_WARP, is_upper ? x[i] : x[i + bit], bit);
      x[i] = is_upper ? taken : x[i], x[i + bit] = is_upper ? x[i + bit] : taken;
    }
  }
}

template <class T>
struct ValueWarps {
  using Output = float[VALUE_SIZE / 4];

  const LatentParams& p;
  LatentStorage& shared;
  const u32 warp;  // of the eight
  BandLoader<T> loader{p, shared, warp};
  int stage = 0;
  PipelineState<HANDOVERS> handover;

  DEVICE float2 take_factors() {
    handover.wait_full(shared.handover);
    const float2 factors = shared.factors[handover.stage][threadIdx.x % 128 / 4];
    handover.release(shared.handover);
    return factors;
  }

  DEVICE void start_product(Output& out, float2 factor) const {
    if (__any_sync(FULL_WARP, factor.x != 1.f || factor.y != 1.f)) {
      UNROLL for (int i = 0; i < VALUE_SIZE / 4; ++i) out[i] *= row_of(i) ? factor.y : factor.x;
    }
    const u32 tile = shared.stage_address(stage);
    const u32 values = tile + warp / 4 * (VALUE_PANELS / 2 * PANEL_BYTES);
    fence_operand(out);
    wgmma_fence();
    UNROLL for (int i = 0; i < TILE / 16; ++i) {
      wgmma_values<T>(out, band_descriptor(tile, LAST_PANEL + 32 * i),
                      band_descriptor(values, 2 * i * BAND_BYTES));
    }
    wgmma_commit();
  }

  // A partial is stored like the output: normalized, and in the element type.
  DEVICE void store(const Output& out, const Job& job, float2 scales) const {
    u32 pairs[2][VALUE_SIZE / 64][4];
    UNROLL for (int i = 0; i < VALUE_SIZE / 4; i += 2) {
      const float scale = row_of(i) ? scales.y : scales.x;
      u32& pair = pairs[row_of(i)][i / 16][i / 4 % 4];
      pair = pack<T>(out[i] * scale, out[i + 1] * scale);
      asm volatile("" : "+r"(pair));  // all are packed first, which frees registers for the rest
    }
    UNROLL for (int r = 0; r < 2; ++r) {
      const JobRow<T> row(job, warp % 4 * 16 + lane_id() / 4 + 8 * r);
      if (!__any_sync(FULL_WARP, row.exists)) return;
      uint4* to = (uint4*)(job.split < 0 ? p.out : (u16*)p.partial_out);
      if (row.exists) to += row.destination(p, job) * (VALUE_SIZE / 8);
      to += warp / 4 * (VALUE_SIZE / 16) + lane_id() % 4;
      UNROLL for (int i = 0; i < VALUE_SIZE / 64; ++i) {
        u32(&x)[4] = pairs[r][i];
        transpose_in_quad(x);
        if (row.exists) to[4 * i] = {x[0], x[1], x[2], x[3]};
      }
    }
  }

  DEVICE void advance() { stage = stage == STAGES - 1 ? 0 : stage + 1; }

  DEVICE void refill_only(BandFinder<T>& finder) {
    take_factors();
    loader.load(finder.next(stage), stage);
    advance();
  }

  DEVICE void run_round() {
    BandFinder<T> finder{p, shared, warp};
    NO_UNROLL for (int i = 0; i < STAGES; ++i, advance()) loader.load(finder.next(stage), stage);
    NO_UNROLL for (int i = 0; i < warp_uniform(shared.num_jobs); ++i) {
      refill_only(finder);  // the stage of the queries
      Output out = {};
      NO_UNROLL for (int left = warp_uniform(shared.jobs[i].kv_tiles); left; --left, advance()) {
        if (!T::LATENT) refill_only(finder);  // that of the keys
        start_product(out, take_factors());
        const Band band = finder.next(stage);
        wgmma_wait();
        fence_operand(out);
        sync_among<VALUE_WARPS>();
        loader.load(band, stage);
      }
      store(out, shared.jobs[i], take_factors());
    }
  }

  DEVICE void run() {
    for (;;) {
      sync_among<WHOLE_CTA>();
      run_round();
      if (warp_uniform(shared.is_last_round)) return;
      sync_among<WHOLE_CTA>();
    }
  }
};

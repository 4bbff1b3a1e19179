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
  PipelineState<STAGES> state;

  DEVICE static u32 row_pair() { return threadIdx.x % 128 / 4; }

  DEVICE void accumulate(Output& out) const {
    const float2 factor = shared.factors[state.stage][row_pair()];
    if (__any_sync(FULL_WARP, factor.x != 1.f || factor.y != 1.f)) {
      UNROLL for (int i = 0; i < VALUE_SIZE / 4; ++i) out[i] *= row_of(i) ? factor.y : factor.x;
    }
    const u32 stage = smem_address(shared.stages[state.stage]);
    const u32 values = stage + warp / 4 * (VALUE_PANELS / 2 * PANEL_BYTES);
    fence_operand(out);
    wgmma_fence();
    UNROLL for (int i = 0; i < TILE / 16; ++i) {
      wgmma_values<T>(out, band_descriptor(stage, LAST_PANEL + 32 * i),
                      band_descriptor(values, 2 * i * BAND_BYTES));
    }
    wgmma_commit();
    wgmma_wait();
    fence_operand(out);
  }

  // A partial is stored like the output: normalized, and in the element type.
  DEVICE void store(const Output& out, const Job& job, float2 scales) const {
    UNROLL for (int r = 0; r < 2; ++r) {
      const JobRow<T> row(p, job, warp % 4 * 16 + lane_id() / 4 + 8 * r);
      if (!__any_sync(FULL_WARP, row.exists)) return;
      uint4* to = (uint4*)(job.split < 0 ? p.out : (u16*)p.partial_out);
      if (row.exists) to += row.destination(p, job) * (VALUE_SIZE / 8);
      to += warp / 4 * (VALUE_SIZE / 16) + lane_id() % 4;
      const float scale = r ? scales.y : scales.x;
      UNROLL for (int i = 0; i < VALUE_SIZE / 64; ++i) {
        u32 x[4];
        UNROLL for (int j = 0; j < 4; ++j) {
          const float* two = out + 16 * i + 4 * j + 2 * r;
          x[j] = pack<T>(two[0] * scale, two[1] * scale);
        }
        transpose_in_quad(x);
        if (row.exists) to[4 * i] = {x[0], x[1], x[2], x[3]};
      }
    }
  }

  DEVICE void run_round() {
    Loader<T> loader{p, shared, warp};
    NO_UNROLL for (int i = 0; i < STAGES; ++i) loader.load((state.stage + i) % STAGES);
    NO_UNROLL for (int i = 0; i < shared.num_jobs; ++i) {
      Output out = {};
      NO_UNROLL for (int kv_tile = -1; kv_tile < shared.jobs[i].kv_tiles; ++kv_tile) {
        shared.scored[state.stage].wait(state.phase);
        if (kv_tile >= 0) accumulate(out);  // else the stage held the queries
        sync_among<VALUE_WARPS>();
        loader.load(state.stage);
        state.advance();
      }
      store(out, shared.jobs[i], shared.scales[i % 2][row_pair()]);
    }
  }

  DEVICE void run() {
    for (;;) {
      sync_among<WHOLE_CTA>();
      run_round();
      if (shared.is_last_round) return;
      sync_among<WHOLE_CTA>();
    }
  }
};

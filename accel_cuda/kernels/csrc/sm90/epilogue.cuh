// Writes a warp's 16 finished rows, as output or as partials.
#pragma once

#include "common/softmax.cuh"
#include "common/work_list.cuh"
#include "sm90/traits.cuh"

DEVICE void stmatrix(u32 to, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(a),
               "r"(b), "r"(c), "r"(d)
               : "memory");
}

// The output's row for a row of the job, counted from `first_out_row`.
template <class T>
DEVICE u32 out_row(const Problem& p, u32 row) {
  return row / T::GROUP * p.kv_heads * T::GROUP + row % T::GROUP;
}

template <class T>
DEVICE i64 first_out_row(const Problem& p, const Job& job) {
  return ((i64)job.first_token * p.kv_heads + job.kv_head) * T::GROUP;
}

// Rounds PANELS panels of a warp's output, from `first_panel` on, into its rows of shared memory.
template <class T, int PANELS>
DEVICE void stage_output(const float (&out)[T::OUT_REGISTERS], const OnlineSoftmax<T>& softmax,
                         u32 own_rows, int first_panel) {
  UNROLL for (int i = 0; i < 4 * PANELS && 64 * first_panel + 16 * i < T::VALUE_HEAD_SIZE; ++i) {
    auto pair = [&](int j) {
      const float* two = out + 32 * first_panel + 8 * i + 2 * j;
      return pack<T>(two[0] * softmax.final_scale(j % 2), two[1] * softmax.final_scale(j % 2));
    };
    u32 to = swizzled(own_rows, T::Q_PANEL_BYTES, lane_id() % 16, 2 * i + lane_id() / 16);
    stmatrix(to, pair(0), pair(1), pair(2), pair(3));
  }
}

// Copies them from there to the output, with stores that coalesce.
template <class T, int PANELS>
DEVICE void copy_staged(const Params& p, const Job& job, u32 own_rows, u32 warp_row,
                        int first_panel) {
  constexpr int SIZE = T::VALUE_HEAD_SIZE;
  const u32 lane = lane_id();
  uint4 chunks[4][PANELS];
  UNROLL for (int i = 0; i < 4; ++i) {
    u32 from = swizzled(own_rows, T::Q_PANEL_BYTES, 4 * i + lane / 8, lane % 8);
    UNROLL for (int panel = 0; panel < PANELS; ++panel) {
      chunks[i][panel] = smem_load_16_bytes(from + panel * T::Q_PANEL_BYTES);
    }
  }
  uint4* first = (uint4*)(p.out + first_out_row<T>(p, job) * SIZE);
  UNROLL for (int i = 0; i < 4; ++i) {
    u32 row = warp_row + 4 * i + lane / 8;
    uint4* to = first + (out_row<T>(p, row) * (SIZE / 8) + lane % 8);
    UNROLL for (int panel = 0; panel < PANELS; ++panel) {
      const int chunk = 8 * (first_panel + panel);
      if (row < job.tokens * T::GROUP && chunk + lane % 8 < SIZE / 8) to[chunk] = chunks[i][panel];
    }
  }
}

// The output is staged in the warp's own rows of the Q tile, or else one panel at a time.
template <class T>
DEVICE void store_output(const Params& p, const Job& job, const float (&out)[T::OUT_REGISTERS],
                         const OnlineSoftmax<T>& softmax, u32 own_rows, u32 warp_row) {
  constexpr int PANELS = T::HAS_OUT_PANELS ? 1 : T::V_PANELS;
  UNROLL for (int done = 0; done < T::V_PANELS; done += PANELS) {
    if (T::HAS_OUT_PANELS) __syncwarp();
    stage_output<T, PANELS>(out, softmax, own_rows, done);
    if (T::PRODUCER_STORES && job.stored_boxes) break;
    __syncwarp();
    copy_staged<T, PANELS>(p, job, own_rows, warp_row, done);
  }
  if (p.lse && lane_id() % 4 == 0) {
    float* lse = p.lse + first_out_row<T>(p, job);
    UNROLL for (int r = 0; r < 2; ++r) {
      u32 row = warp_row + lane_id() / 4 + 8 * r;
      if (row < job.tokens * T::GROUP) lse[out_row<T>(p, row)] = softmax.final_lse(r);
    }
  }
}

// The first partial of the token that this row of the job belongs to.
template <class T>
DEVICE int first_partial_of(const Problem& p, const Job& job, u32 row) {
  int token = min(row / T::GROUP, job.tokens - 1);
  if (T::DENSE) return (job.first_token + token) * p.num_splits;
  return combines_of(p)[job.combine + token].first_partial;
}

// A partial is normalized, with its log-sum-exp as the maximum and a sum of 1. A huge row is not,
// since adding the sum's logarithm to its maximum would lose the sum.
template <class T>
DEVICE void store_partial(const Params& p, const Job& job, const float (&out)[T::OUT_REGISTERS],
                          const OnlineSoftmax<T>& softmax, const int (&first_partial)[2],
                          u32 thread_row) {
  UNROLL for (int r = 0; r < 2; ++r) {
    u32 row = thread_row + 8 * r;
    if (row >= job.tokens * T::GROUP) continue;
    const i64 partial = first_partial[r] + job.split;
    const i64 at = (partial * p.kv_heads + job.kv_head) * T::GROUP + row % T::GROUP;
    const float row_max = softmax.row_max[r], row_sum = softmax.row_sum[r];
    const float scale = is_huge(row_max) ? 1.f : divide_or_zero(1.f, row_sum);
    const float2 stats =
        is_huge(row_max) ? float2{row_max, row_sum} : float2{row_max + fast_log2(row_sum), 1.f};
    if (lane_id() % 4 == 0) p.partial_stats[at] = stats;
    float2* to = (float2*)(p.partial_out + at * T::VALUE_HEAD_SIZE) + lane_id() % 4;
    UNROLL for (int i = 0; i < T::VALUE_HEAD_SIZE / 8; ++i) {
      const float* two = out + 4 * i + 2 * r;
      to[4 * i] = {two[0] * scale, two[1] * scale};
    }
  }
}

// Combines the latent kernel's partials, in a fixed order.
#pragma once

#include "common/combine.cuh"
#include "sm90/latent/division.cuh"

// Two chunks of a row, half a row apart, as a sum of weighted partials.
template <class T>
struct Cell {
  static constexpr int PER_ROW = VALUE_SIZE / 16;
  static constexpr int AT_ONCE = 2;  // partials that share one wait for memory

  u32 head, chunk;
  float row_max, row_sum, out[16] = {};

  DEVICE void raise_to(float raised) {
    const float factor = fast_exp2(row_max - raised);
    row_max = raised, row_sum *= factor;
    UNROLL for (float& x : out) x *= factor;
  }

  // Adds every `step`-th partial from `first` to `end`.
  DEVICE void add(const Params& p, int first, int end, int step) {
    NO_UNROLL for (; first < end; first += AT_ONCE * step) {
      float2 stats[AT_ONCE];
      uint4 low[AT_ONCE], high[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        stats[i] = {NO_SCORE, 0.f}, low[i] = high[i] = {};
        if (first + i * step >= end) continue;
        const i64 row = (i64)(first + i * step) * T::HEADS + head;
        const uint4* from = (const uint4*)p.partial_out + row * (2 * PER_ROW) + chunk;
        stats[i] = p.partial_stats[row], low[i] = from[0], high[i] = from[PER_ROW];
      }
      float raised = row_max;
      UNROLL for (const float2& each : stats) raised = fmaxf(raised, each.x);
      raise_to(raised);
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        const float weight = fast_exp2(stats[i].x - row_max) * stats[i].y;
        const uint4 a = low[i], b = high[i];
        const u32 pairs[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
        row_sum += weight;
        UNROLL for (int j = 0; j < 16; ++j) {
          out[j] += weight * to_float<T>(pairs[j / 2] >> j % 2 * 16);
        }
      }
    }
  }

  // Sums over the lanes that are a multiple of `distance` apart.
  DEVICE void reduce(int distance) {
    NO_UNROLL for (; distance < 32; distance *= 2) {
      raise_to(fmaxf(row_max, __shfl_xor_sync(FULL_WARP, row_max, distance)));
      row_sum += __shfl_xor_sync(FULL_WARP, row_sum, distance);
      UNROLL for (float& x : out) x += __shfl_xor_sync(FULL_WARP, x, distance);
    }
  }

  DEVICE void store(const Params& p, int token) const {
    const i64 row = (i64)token * T::HEADS + head;
    const float scale = divide_or_zero(1.f, row_sum);
    auto pair = [&](int i) { return pack<T>(out[i] * scale, out[i + 1] * scale); };
    uint4* to = (uint4*)p.out + row * (2 * PER_ROW) + chunk;
    to[0] = {pair(0), pair(2), pair(4), pair(6)};
    to[PER_ROW] = {pair(8), pair(10), pair(12), pair(14)};
    if (p.lse && chunk == 0) p.lse[row] = (row_max + fast_log2(row_sum)) * LN_2;
  }
};

// A token's cells are combined in turns of a warp. This takes every `step`-th from `turn`.
template <class T>
DEVICE void combine_token(const Params& p, const Combine& record, u32 turn, u32 step) {
  const int first = record.first_partial, count = record.num_partials;
  // Several lanes divide the partials of a cell that has many.
  const u32 log_lanes = min(32 - __clz((count - 1) / Cell<T>::AT_ONCE), 5);
  const u32 cells = 32 >> log_lanes, part = lane_id() >> 5 - log_lanes;
  NO_UNROLL for (; turn * cells < T::HEADS * Cell<T>::PER_ROW; turn += step) {
    const u32 at = turn * cells + (lane_id() & cells - 1), head = at / Cell<T>::PER_ROW;
    const Partial<T> sink = part ? Partial<T>{} : Partial<T>::of_sink(p, head);
    Cell<T> cell{head, at % Cell<T>::PER_ROW, sink.row_max, sink.row_sum};
    cell.add(p, first + part, first + count, 1 << log_lanes);
    cell.reduce(cells);
    if (!part) cell.store(p, record.token);
  }
}

// Any grid will do. `count` is of the work list's records, or else of the attention kernel's pairs.
// Each of the latter is one partial's, whose number is in `unused`, and stands for a share of the
// token's cells. So the work is even, however long a sequence is.
template <class T>
DEVICE void combine_partials(const LatentParams& p, bool is_listed, u32 count) {
  if (!count) return;
  const u32 ctas = max(gridDim.x / count, 1), warps = ctas * (blockDim.x / 32);  // for each
  const u32 warp = (blockIdx.x % ctas * blockDim.x + threadIdx.x) / 32, size = is_listed ? 1 : 2;
  const Combine* records = is_listed ? combines_of(p) : (const Combine*)p.split_records;
  NO_UNROLL for (u32 index = blockIdx.x / ctas; index < count; index += gridDim.x / ctas) {
    NO_UNROLL for (u32 i = 0; i < size; ++i) {
      const Combine record = records[index * size + i];
      if ((u32)record.token >= (u32)p.num_tokens) continue;
      const u32 shares = is_listed ? 1 : record.num_partials, share = is_listed ? 0 : record.unused;
      combine_token<T>(p, record, share + shares * warp, shares * warps);
    }
  }
}

// Combines the latent kernel's partials, in a fixed order.
#pragma once

#include "common/combine.cuh"
#include "sm90/latent/division.cuh"

// Eight columns of a row, as a sum of weighted partials.
template <class T>
struct Cell {
  static constexpr int AT_ONCE = 4;  // partials that share one wait for memory

  float row_max, row_sum, out[8] = {};

  DEVICE void raise_to(float raised) {
    const float factor = fast_exp2(row_max - raised);
    row_max = raised, row_sum *= factor;
    UNROLL for (float& x : out) x *= factor;
  }

  // Adds every `step`-th partial from `first` to `end`.
  DEVICE void add(const Params& p, int first, int end, int step, u32 head, u32 chunk, bool is_rehearsal) {
    NO_UNROLL for (; first < end; first += AT_ONCE * step) {
      float2 stats[AT_ONCE];
      uint4 chunks[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        stats[i] = {NO_SCORE, 0.f}, chunks[i] = {};
        if (is_rehearsal | (first + i * step >= end)) continue;
        const i64 row = (i64)(first + i * step) * (T::KV_HEADS * T::GROUP) + head;
        stats[i] = p.partial_stats[row];
        chunks[i] = ((const uint4*)p.partial_out)[row * (VALUE_SIZE / 8) + chunk];
      }
      float raised = row_max;
      UNROLL for (const float2& each : stats) raised = fmaxf(raised, each.x);
      raise_to(raised);
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        const float weight = fast_exp2(stats[i].x - row_max) * stats[i].y;
        const u32 pairs[] = {chunks[i].x, chunks[i].y, chunks[i].z, chunks[i].w};
        row_sum += weight;
        UNROLL for (int j = 0; j < 8; ++j) out[j] += weight * to_float<T>(pairs[j / 2] >> j % 2 * 16);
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

  DEVICE void store(const Params& p, i64 row, u32 chunk) const {
    const float scale = divide_or_zero(1.f, row_sum);
    auto pair = [&](int i) { return pack<T>(out[i] * scale, out[i + 1] * scale); };
    ((uint4*)p.out)[row * (VALUE_SIZE / 8) + chunk] = {pair(0), pair(2), pair(4), pair(6)};
    if (p.lse && chunk == 0) p.lse[row] = (row_max + __log2f(row_sum)) * LN_2;
  }
};

// Any grid will do. The attention kernel leaves a record for each partial, which stands for a share
// of the token's cells. So the work is even, however long a sequence is.
template <class T>
DEVICE void combine_partials(const LatentParams& p, bool is_listed, u32 num_records, bool is_rehearsal) {
  if (!num_records) return;
  constexpr u32 HEADS = T::KV_HEADS * T::GROUP, WARPS = T::COMBINE_THREADS / 32;
  const u32 ctas = max(gridDim.x / num_records, 1), step = gridDim.x / ctas;  // for each record
  const Combine* records = is_listed ? combines_of(p) : (const Combine*)p.split_records;
  NO_UNROLL for (u32 index = blockIdx.x / ctas; index < num_records; index += step) {
    Combine record = {0, 0, 2 * Cell<T>::AT_ONCE, 0};
    if (!is_rehearsal) record = records[index];
    const auto [token, first, count, split] = record;
    if ((u32)token >= (u32)p.num_tokens) continue;
    const u32 shares = is_listed ? 1 : count, share = is_listed ? 0 : split;
    // Several lanes divide the partials of a cell that has many.
    const u32 log_lanes = min(32 - __clz((count - 1) / Cell<T>::AT_ONCE), 4);
    const u32 cells_per_warp = 32 >> log_lanes, part = lane_id() >> 5 - log_lanes;
    u32 turn = share + shares * (blockIdx.x % ctas * WARPS + threadIdx.x / 32);
    NO_UNROLL for (; turn < 2 * HEADS << log_lanes; turn += shares * ctas * WARPS) {
      const u32 at = turn * cells_per_warp + (lane_id() & cells_per_warp - 1);
      const u32 head = at / (VALUE_SIZE / 8), chunk = at % (VALUE_SIZE / 8);
      const Partial<T> sink = part ? Partial<T>{} : Partial<T>::of_sink(p, head);
      Cell<T> cell{sink.row_max, sink.row_sum};
      cell.add(p, first + part, first + count, 1 << log_lanes, head, chunk, is_rehearsal);
      cell.reduce(cells_per_warp);
      if (is_rehearsal) return;
      if (!part) cell.store(p, (i64)token * HEADS + head, chunk);
    }
  }
}

// Combines partial results over disjoint keys (split-KV). The order is fixed, and so are the bits.
#pragma once

#include "common/softmax.cuh"
#include "common/work_list.cuh"

// A quad (four columns) of one row's result. The output is `out / row_sum`.
template <class T>
struct Partial {
  float row_max = NO_SCORE, row_sum = 0.f;
  float4 out = {};

  // A sink is like a key whose value is zero.
  static DEVICE Partial of_sink(const Params& p, int head) {
    const float sink = T::SINKS ? sink_of<T>(p, head) : NO_SCORE;
    return sink > NO_SCORE ? Partial{sink, 1.f} : Partial{};
  }

  // Adds `read(0)` to `read(count - 1)`. AT_ONCE of them share one wait for memory.
  template <int AT_ONCE, class Read>
  DEVICE void add(int count, Read read) {
    NO_UNROLL for (int first = 0; first < count; first += AT_ONCE) {
      Partial others[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        if (first + i < count) others[i] = read(first + i);
      }
      float raised = row_max;
      UNROLL for (const Partial& other : others) raised = fmaxf(raised, other.row_max);
      const float factor = fast_exp2(row_max - raised);
      row_max = raised, row_sum *= factor;
      out = {out.x * factor, out.y * factor, out.z * factor, out.w * factor};
      UNROLL for (const Partial& other : others) {
        const float weight = fast_exp2(other.row_max - row_max);
        row_sum += weight * other.row_sum;
        out.x += weight * other.out.x, out.y += weight * other.out.y;
        out.z += weight * other.out.z, out.w += weight * other.out.w;
      }
    }
  }

  // Writes the final output. `row` counts tokens times heads.
  DEVICE void store(const Params& p, i64 row, u32 quad) const {
    const float scale = divide_or_zero(1.f, row_sum);
    ((uint2*)p.out)[row * T::QUADS + quad] = {pack<T>(out.x * scale, out.y * scale),
                                              pack<T>(out.z * scale, out.w * scale)};
    if (p.lse && quad == 0) p.lse[row] = (row_max + fast_log2(row_sum)) * LN_2;
  }
};

// Combines the partials that the tile kernel wrote. Any grid will do.
template <class T>
DEVICE void combine_splits(const Params& p) {
  const u32 heads = p.kv_heads * T::GROUP;
  const u32 ctas_per_token = (heads * T::QUADS + blockDim.x - 1) / blockDim.x;
  for (u32 turn = blockIdx.y * gridDim.x + blockIdx.x;; turn += gridDim.x * gridDim.y) {
    const int index = turn / ctas_per_token;
    const u32 cell = turn % ctas_per_token * blockDim.x + threadIdx.x;
    const u32 head = cell / T::QUADS, quad = cell % T::QUADS;
    Combine combine = {index, index * p.num_splits, p.num_splits};
    // The record is read before the count is known, so that the two loads overlap.
    if (!T::DENSE) *(int4*)&combine = ((const int4*)combines_of(p))[min(index, p.max_combines - 1)];
    if (index >= (T::DENSE ? p.batch * p.queries : header_of(p).num_combines)) return;
    if (head >= heads || (!T::DENSE && combine.token >= p.num_tokens)) continue;
    Partial<T> total = Partial<T>::of_sink(p, head);
    auto read = [&](int i) {
      const i64 row = (i64)(combine.first_partial + i) * heads + head;
      const float2 stats = p.partial_stats[row];
      return Partial<T>{stats.x, stats.y, ((const float4*)p.partial_out)[row * T::QUADS + quad]};
    };
    if (combine.num_partials <= 4) total.template add<4>(combine.num_partials, read);
    else total.template add<16>(combine.num_partials, read);
    total.store(p, (i64)combine.token * heads + head, quad);
  }
}

// Gives the rows of q that no sequence owns the result of a query that sees no key. Any grid will do.
template <class T>
DEVICE void clear_padding(const Params& p, int first_token, int end_token) {
  const u32 heads = p.kv_heads * T::GROUP, ctas = gridDim.x * gridDim.y;
  for (int i = blockIdx.y * gridDim.x + blockIdx.x;; i += ctas) {
    const int token = i < first_token ? i : i - first_token + end_token;
    if (token >= p.num_tokens) return;
    NO_UNROLL for (u32 cell = threadIdx.x; cell < heads * T::QUADS; cell += blockDim.x) {
      const u32 head = cell / T::QUADS;
      Partial<T>::of_sink(p, head).store(p, (i64)token * heads + head, cell % T::QUADS);
    }
  }
}

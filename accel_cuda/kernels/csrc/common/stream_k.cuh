// Stream-K for decode kernels. The sequences' KV tiles lie end to end, and each CTA group (a CTA
// for each KV head) takes a range of `range_tiles` of them. The grid is KV heads by CTA groups.
// A KV tile holds WARP_KEYS keys for each warp of the CTA.
//
// A CTA takes DECODE_ROWS of a sequence's rows, which count its tokens times a GQA group's heads.
// With ROW_TILES a step may have more, and a CTA group then has all KV heads for each such tile.
#pragma once

#include "common/combine.cuh"
#include "common/decode_traits.cuh"
#include "common/gather.cuh"
#include "common/mask.cuh"

DEVICE int num_warps() { return blockDim.x / 32; }

template <class T>
DEVICE u32 kv_head_of(const Problem& p) {
  return T::ROW_TILES ? blockIdx.x % p.kv_heads : blockIdx.x;
}

template <class T>
DEVICE u32 first_row_of(const Problem& p) {
  return T::ROW_TILES ? blockIdx.x / p.kv_heads * T::DECODE_ROWS : 0;
}

// Combining a sequence of so few warp tiles would cost more than splitting it saves.
constexpr int UNSPLIT_WARP_TILES = 16;

DEVICE bool is_unsplit(int kv_tiles) { return (u64)kv_tiles * num_warps() <= UNSPLIT_WARP_TILES; }

struct StreamKRange {
  int sequence;    // one at or before the first KV tile's
  int begin, end;  // KV tiles
};

// The whole CTA finds its range, in shared memory. An unsplit sequence goes to the range in which
// it begins.
DEVICE void find_range(const Problem& p, int range_tiles, StreamKRange& range) {
  const Sequence* sequences = sequences_of(p);
  const int begin = blockIdx.y * range_tiles, end = begin + range_tiles;
  NO_UNROLL for (int i = threadIdx.x; i <= p.max_sequences; i += blockDim.x) {
    const bool is_past = i == p.max_sequences;
    const int from = sequences[i].first_kv_tile;
    const int to = is_past ? 0x7fffffff : sequences[i + 1].first_kv_tile;
    auto boundary = [&](int tile) {
      return is_past ? from : tile > from && is_unsplit(to - from) ? to : tile;
    };
    if ((from <= begin) & (begin < to)) range.sequence = i, range.begin = boundary(begin);
    if ((from <= end) & (end < to)) range.end = boundary(end);
  }
  __syncthreads();
}

// Walks a range, and says where this warp's keys are in each KV tile.
template <class T>
struct KvIterator {
  // A box lies within one block. A gather's is one key, and each lane has its own.
  static constexpr int BOXES = T::BOX_KEYS == 1 ? 1 : T::WARP_KEYS / T::BOX_KEYS;

  Sequence sequence;
  int index, tokens;         // the sequence's number, and its query tokens
  int kv_tile, end_kv_tile;  // the current one, and the sequence's end
  int key_begin, key;        // the first key that any query sees, and the warp's first
  int blocks[BOXES];         // -1 past the sequence's end

  DEVICE int position() const { return sequence.kv_len - tokens; }  // of the first query
  DEVICE QueryTile queries() const { return {sequence.first_token, tokens, position()}; }

  // The sequence's rows that this CTA takes. It has none if this is 0 or less.
  DEVICE int rows(const Problem& p) const {
    if (!T::ROW_TILES) return tokens * T::GROUP;
    return min(tokens * T::GROUP - (int)first_row_of<T>(p), T::DECODE_ROWS);
  }

  // Skips the sequences of which the CTA has no rows, perhaps to the range's end.
  DEVICE void find_sequence(const Problem& p, int range_end) {
    const Sequence* sequences = sequences_of(p);
    do {
      sequence = sequences[++index];
      const Sequence next = sequences[index + 1];
      end_kv_tile = next.first_kv_tile, tokens = next.first_token - sequence.first_token;
      if (T::ROW_TILES && rows(p) <= 0) kv_tile = max(kv_tile, end_kv_tile);
    } while (end_kv_tile <= kv_tile && (!T::ROW_TILES || kv_tile < range_end));
    // Only a step past its plan's capacity has more queries than fit.
    if (!T::ROW_TILES) tokens = min(tokens, T::DECODE_ROWS / T::GROUP);
    key_begin = T::WINDOWED ? visible_keys<T>(p, {0, sequence.kv_len}, queries(), 0).begin : 0;
    key = key_begin / T::BOX_KEYS * T::BOX_KEYS;
    key += ((kv_tile - sequence.first_kv_tile) * num_warps() + threadIdx.x / 32) * T::WARP_KEYS;
  }

  DEVICE void find_blocks(const Problem& p) {
    if constexpr (T::BOX_KEYS == 1) {
      blocks[0] = lane_block<T, T::WARP_KEYS>(p, sequence.kv_offset, key, sequence.kv_len);
    } else {
      UNROLL for (int i = 0; i < BOXES; ++i) {
        int first = key + i * T::BOX_KEYS;
        blocks[i] = first < sequence.kv_len ? block_of<T>(p, sequence.kv_offset, first) : -1;
      }
    }
  }

  DEVICE void advance(const Problem& p, int range_end) {
    key += num_warps() * T::WARP_KEYS;
    ++kv_tile;
    // The scheduler has only a bound on the keys in a window, so the last KV tiles may be empty.
    if (T::WINDOWED && key - (int)(threadIdx.x / 32) * T::WARP_KEYS >= sequence.kv_len) {
      kv_tile = end_kv_tile;
    }
    if (kv_tile == end_kv_tile && kv_tile < range_end) find_sequence(p, range_end);
    find_blocks(p);
  }
};

// A row of a warp's or a CTA's partial for one sequence.
template <class T>
struct PartialRow {
  float4 out[4 * T::V_STEPS];
  float4 stats;  // row_max, row_sum and zeros: L2 would fetch a sector that is written in part
};

// Some quads of one row, which one thread combines. A wide row has few threads, so each takes more.
template <class T>
struct PartialCell {
  static constexpr int QUADS = T::QUADS > 64 && T::QUADS % 4 == 0 ? 4 : T::QUADS > 32 ? 2 : 1;
  static constexpr int PER_ROW = T::QUADS / QUADS;  // and so the distance between a cell's quads
  // So many partials share one wait for memory. A window has few.
  static constexpr int AT_ONCE = QUADS == 1 && !T::WINDOWED ? 8 : 4;

  Partial<T> quads[QUADS];

  DEVICE PartialCell(Partial<T> first) {
    UNROLL for (Partial<T>& each : quads) each = first;
  }

  DEVICE void add(const PartialRow<T>* rows, u32 count, u32 stride, u32 first_quad) {
    NO_UNROLL for (u32 first = 0; first < count; first += AT_ONCE) {
      // NVRTC 13 would construct only the first row of a 2-D array of `Partial`.
      float2 stats[AT_ONCE];
      float4 outs[QUADS][AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; ++i) {
        const PartialRow<T>& row = rows[(first + i) * stride];
        const bool exists = first + i < count;
        stats[i] = exists ? *(const float2*)&row.stats : float2{NO_SCORE, 0.f};
        UNROLL for (int n = 0; n < QUADS; ++n) {
          outs[n][i] = exists ? row.out[first_quad + n * PER_ROW] : float4{};
        }
      }
      UNROLL for (int n = 0; n < QUADS; ++n) {
        quads[n].template add<AT_ONCE>(
            AT_ONCE, [&](int i) { return Partial<T>{stats[i].x, stats[i].y, outs[n][i]}; });
      }
    }
  }
};

// Combines the warps' partials. Shared memory has room for PARTIAL_ROWS of each, and `store_rest`
// then puts any others there. If the sequence is split, each CTA stores its own partial, and the
// last to arrive combines them in a further pass of the same loop, whose code is cached by then.
template <class T, class StoreRest>
DEVICE void combine_sequence(const Params& p, const PartialRow<T>* partials,
                             const KvIterator<T>& at, u32 range_tiles, PartialRow<T>* cta_partials,
                             u32* arrivals, StoreRest store_rest) {
  constexpr bool HAS_REST = T::PARTIAL_ROWS < T::DECODE_ROWS;
  using Cell = PartialCell<T>;
  const u32 rows = at.rows(p);
  u32 first_group = blockIdx.y, groups = 1;
  const u32 begin = first_group * range_tiles;
  const int first_kv_tile = at.sequence.first_kv_tile;
  const bool is_within = first_kv_tile >= begin && at.end_kv_tile <= begin + range_tiles;
  if (!is_within && !is_unsplit(at.end_kv_tile - first_kv_tile)) {
    first_group = first_kv_tile / range_tiles;
    groups = (at.end_kv_tile - 1) / range_tiles - first_group + 1;
  }
  // A CTA has up to two split sequences, one at each end of its range.
  auto* of_ctas = cta_partials + 2 * (blockIdx.x * gridDim.y + first_group) * T::DECODE_ROWS;
  u32 count = num_warps(), stride = T::PARTIAL_ROWS;  // of the partials that a pass reads
  u32 first_row = 0, end_row = HAS_REST ? min(rows, stride) : rows;
  __syncthreads();
  NO_UNROLL for (bool is_final = groups == 1;;) {
    NO_UNROLL for (u32 i = first_row * Cell::PER_ROW + threadIdx.x; i < end_row * Cell::PER_ROW;
                   i += blockDim.x) {
      const u32 row = i / Cell::PER_ROW, first_quad = i % Cell::PER_ROW;
      const u32 in_sequence = first_row_of<T>(p) + row;
      const u32 head = kv_head_of<T>(p) * T::GROUP + in_sequence % T::GROUP;
      const i64 token = at.sequence.first_token + in_sequence / T::GROUP;
      Cell cell(is_final ? Partial<T>::of_sink(p, head) : Partial<T>{});
      cell.add(partials + (row - first_row), count, stride, first_quad);
      UNROLL for (int n = 0; n < Cell::QUADS; ++n) {
        const Partial<T>& total = cell.quads[n];
        const u32 quad = first_quad + n * Cell::PER_ROW;
        if (!is_final) {
          PartialRow<T>& own = of_ctas[(blockIdx.y - first_group) * T::DECODE_ROWS + row];
          own.out[quad] = total.out;
          if (quad == 0) own.stats = {total.row_max, total.row_sum, 0.f, 0.f};
        } else if (token < p.num_tokens) {
          total.store(p, token * p.kv_heads * T::GROUP + head, quad);
        }
      }
    }
    __syncthreads();
    if (HAS_REST && end_row < rows) {
      store_rest();
      first_row = end_row, end_row = rows;
      __syncthreads();
      continue;
    }
    if (is_final) return;
    u32* counter = arrivals + (first_group * gridDim.x + blockIdx.x);
    is_final =
        __syncthreads_or(threadIdx.x == 0 && atomic_inc_acq_rel(counter, groups - 1) == groups - 1);
    if (!is_final) return;
    partials = of_ctas, count = groups, stride = T::DECODE_ROWS, first_row = 0;
  }
}

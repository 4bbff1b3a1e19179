// Stream-K for decode kernels. The sequences' KV tiles lie end to end, and each CTA group (a CTA
// for each KV head) takes a range of `range_tiles` of them. The grid is KV heads by CTA groups.
// A KV tile holds WARP_KEYS keys for each warp of the CTA.
#pragma once

#include "common/combine.cuh"
#include "common/gather.cuh"
#include "common/mask.cuh"
#include "common/traits.cuh"

DEVICE int num_warps() { return blockDim.x / 32; }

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
  // A box lies within one block. With small blocks it is one key, and each lane has its own.
  static constexpr int BOXES = T::SMALL_BLOCKS ? 1 : T::WARP_KEYS / T::DECODE_BOX_KEYS;

  Sequence sequence;
  int index, tokens;         // the sequence's number, and its query tokens
  int kv_tile, end_kv_tile;  // the current one, and the sequence's end
  int key_begin, key;        // the first key that any query sees, and the warp's first
  int blocks[BOXES];         // -1 past the sequence's end

  DEVICE int position() const { return sequence.kv_len - tokens; }  // of the first query
  DEVICE QueryTile queries() const { return {sequence.first_token, tokens, position()}; }

  DEVICE void find_sequence(const Problem& p) {
    const Sequence* sequences = sequences_of(p);
    Sequence next;
    do sequence = sequences[++index], next = sequences[index + 1];
    while (next.first_kv_tile <= kv_tile);
    end_kv_tile = next.first_kv_tile;
    // Only a step past its plan's capacity has more queries than fit.
    tokens = min(next.first_token - sequence.first_token, T::DECODE_ROWS / T::GROUP);
    key_begin = T::WINDOWED ? visible_keys<T>(p, {0, sequence.kv_len}, queries(), 0).begin : 0;
    key = key_begin / T::DECODE_BOX_KEYS * T::DECODE_BOX_KEYS;
    key += ((kv_tile - sequence.first_kv_tile) * num_warps() + threadIdx.x / 32) * T::WARP_KEYS;
  }

  DEVICE void find_blocks(const Problem& p) {
    if constexpr (T::SMALL_BLOCKS) {
      blocks[0] = lane_block<T, T::WARP_KEYS>(p, sequence.kv_offset, key, sequence.kv_len);
    } else {
      UNROLL for (int i = 0; i < BOXES; ++i) {
        int first = key + i * T::DECODE_BOX_KEYS;
        blocks[i] = first < sequence.kv_len ? block_of<T>(p, sequence.kv_offset, first) : -1;
      }
    }
  }

  DEVICE void advance(const Problem& p, int range_end) {
    key += num_warps() * T::WARP_KEYS;
    if (++kv_tile == end_kv_tile && kv_tile < range_end) find_sequence(p);
    find_blocks(p);
  }
};

// A warp's or a CTA's partial for one sequence.
template <class T>
struct DecodePartial {
  struct Row {
    float4 out[(T::VALUE_HEAD_SIZE + 15) / 16 * 4];
    float2 stats;  // row_max and row_sum
  } rows[T::DECODE_ROWS];
};

// Combines the warps' partials. If the sequence is split, each CTA stores its own partial, and the
// last to arrive combines them in a second pass of the same loop, whose code is cached by then.
template <class T>
DEVICE void combine_sequence(const Params& p, const DecodePartial<T>* partials,
                             const KvIterator<T>& at, u32 range_tiles, void* cta_partials,
                             u32* arrivals) {
  const u32 kv_head = blockIdx.x, cells = at.tokens * T::GROUP * T::QUADS;
  u32 first_group = blockIdx.y, groups = 1;
  const u32 begin = first_group * range_tiles;
  const int first_kv_tile = at.sequence.first_kv_tile;
  const bool is_within = first_kv_tile >= begin && at.end_kv_tile <= begin + range_tiles;
  if (!is_within && !is_unsplit(at.end_kv_tile - first_kv_tile)) {
    first_group = first_kv_tile / range_tiles;
    groups = (at.end_kv_tile - 1) / range_tiles - first_group + 1;
  }
  // A CTA has up to two split sequences, one at each end of its range.
  auto* of_ctas = (DecodePartial<T>*)cta_partials + 2 * (kv_head * gridDim.y + first_group);
  __syncthreads();
  bool is_final = groups == 1;
  NO_UNROLL for (u32 count = num_warps();; partials = of_ctas, count = groups) {
    NO_UNROLL for (u32 cell = threadIdx.x; cell < cells; cell += blockDim.x) {
      const u32 row = cell / T::QUADS, quad = cell % T::QUADS;
      const u32 head = kv_head * T::GROUP + row % T::GROUP;
      Partial<T> total = is_final ? Partial<T>::of_sink(p, head) : Partial<T>{};
      total.template add<T::DECODE_WARPS>(count, [&](int i) {
        const float2 stats = partials[i].rows[row].stats;
        return Partial<T>{stats.x, stats.y, partials[i].rows[row].out[quad]};
      });
      if (is_final) {
        i64 token = at.sequence.first_token + row / T::GROUP;
        if (token < p.num_tokens) total.store(p, token * p.kv_heads * T::GROUP + head, quad);
      } else {
        auto& own = of_ctas[blockIdx.y - first_group].rows[row];
        own.out[quad] = total.out;
        if (quad == 0) own.stats = {total.row_max, total.row_sum};
      }
    }
    __syncthreads();
    if (is_final) return;
    u32* counter = arrivals + (first_group * p.kv_heads + kv_head);
    is_final =
        __syncthreads_or(threadIdx.x == 0 && atomic_inc_acq_rel(counter, groups - 1) == groups - 1);
    if (!is_final) return;
  }
}

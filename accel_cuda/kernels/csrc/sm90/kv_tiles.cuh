// Which KV tiles a job takes, and in which order. The producers and the consumers all follow it.
#pragma once

#include "sm90/params.cuh"
#include "sm90/traits.cuh"

// ALiBi's bias rises towards the query. Taking the last keys first spares a rescale at each tile.
template <class T>
constexpr bool IS_DESCENDING = T::ALIBI && !T::SPARSE_BLOCK;

// The first key of the KV tile that follows the one at `key`. It may be called on the last too.
template <class T>
DEVICE int next_kv_tile(const SharedStorage<T>& shared, const Job& job, int key) {
  if (IS_DESCENDING<T>) return max(key - T::TILE_KEYS, 0);
  key += T::TILE_KEYS;
  if (!T::SPARSE_BLOCK) return key;
  const u32* bits = shared.kv_tile_bits[&job - shared.jobs];
  u32 tile = (u32)key / T::TILE_KEYS, word = bits[tile / 32] >> tile % 32;
  while (!word) tile = tile / 32 * 32 + 32, word = bits[tile / 32];
  return (tile + __ffs(word) - 1) * T::TILE_KEYS;
}

// Where the KV tiles of a range begin: in a cache, at the box of its first key.
template <class T>
DEVICE int first_loaded_key(KeyRange keys) {
  return T::PAGED ? keys.begin / T::BOX_KEYS * T::BOX_KEYS : keys.begin;
}

template <class T>
DEVICE void cover_keys(Job& job) {
  const auto [begin, end] = job.keys;
  job.first_key = first_loaded_key<T>(job.keys);
  job.kv_tiles = begin < end ? (end - job.first_key + T::TILE_KEYS - 1) / T::TILE_KEYS : 0;
  if (IS_DESCENDING<T>) job.first_key += max(job.kv_tiles - 1, 0) * T::TILE_KEYS;
}

// Sets a bit for each KV tile that the block mask shows, and one past them that ends any search.
// A whole warp calls this. A job lies within one head and one block of queries.
template <class T>
DEVICE void cover_shown_blocks(const TileParams& p, Job& job, u32* bits) {
  constexpr int WORDS_AT_ONCE = 8;  // whose loads share one wait for memory
  job.kv_tiles = 0;
  if (job.keys.begin >= job.keys.end) return;
  const u32 begin = job.keys.begin / T::TILE_KEYS, end = (job.keys.end - 1) / T::TILE_KEYS + 1;
  const BlockMask& mask = p.block_mask;
  const int query_block = (job.first_token - job.kv_offset * p.queries) / T::SPARSE_BLOCK;
  const u8* row = mask.data + job.kv_offset * mask.batch_stride + job.kv_head * mask.head_stride +
                  query_block * mask.query_stride;
  NO_UNROLL for (u32 word = begin / 32; word <= end / 32; word += WORDS_AT_ONCE) {
    bool is_shown[WORDS_AT_ONCE];
    UNROLL for (int i = 0; i < WORDS_AT_ONCE; ++i) {
      const u32 tile = 32 * (word + i) + lane_id(), block = tile * T::TILE_KEYS / T::SPARSE_BLOCK;
      is_shown[i] = tile >= begin && tile < end && (!mask.data || row[block * mask.key_stride]);
    }
    UNROLL for (int i = 0; i < WORDS_AT_ONCE; ++i) {
      const u32 shown = __ballot_sync(FULL_WARP, is_shown[i]);
      if (shown && !job.kv_tiles) job.first_key = (32 * (word + i) + __ffs(shown) - 1) * T::TILE_KEYS;
      job.kv_tiles += __popc(shown);
      if (lane_id() == 0 && word + i <= end / 32) {
        bits[word + i] = shown | (u32)(word + i == end / 32) << end % 32;
      }
    }
  }
}

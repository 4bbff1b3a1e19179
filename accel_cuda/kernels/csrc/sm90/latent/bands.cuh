// What each stage is filled with. A value warp finds one band of it, eight rows.
#pragma once

#include "common/paged_kv.cuh"
#include "sm90/latent/jobs.cuh"

struct Band {
  enum Kind { NOTHING, BOX, ROWS, NARROW_ROWS } kind;
  // The addresses of the rows that this lane copies from, or 0 for zeros: a quarter warp has rows
  // i and i + 4, or four lanes have one narrow row. For a box, its block and its first token.
  u64 from[2];
  bool is_read_once, is_values;
};

// Walks the round's jobs: each one's queries, then its KV tiles. Lane i looks up row i % 8.
template <class T>
struct BandFinder {
  const LatentParams& p;
  LatentStorage& shared;
  const u32 band;
  int job_index = 0, kv_tiles = 0;  // the next job, and what is left of this one
  bool is_values = false;           // whether they come next, if they have stages of their own
  // Shared memory answers slowly during a product, so the job's fields are kept here.
  int column, end, visible_end, kv_offset, token;
  bool is_read_once;
  int key, block;  // of the lane's next row; the block is -1 for no key
  int next_key;    // an index, read yet another KV tile ahead

  DEVICE u32 row() const { return 8 * band + threadIdx.x % 8; }

  // Indices may be anything.
  DEVICE bool is_seen(int key) const { return (u32)key < (u32)visible_end; }

  DEVICE int take_column() {
    const int at = column + row(), key = at < end ? at : -1;
    column += TILE;
    if (!T::TOP_K) return key;
    const int* indices = p.key_indices + token * p.indices_stride;
    return load_if((key >= 0) & (p.key_indices != nullptr), indices + at, key);
  }

  DEVICE void look_up_next_row() {
    key = T::TOP_K ? next_key : take_column();
    block = load_if(is_seen(key), p.block_table + kv_offset + (u32)key / T::BLOCK_SIZE, -1);
    if (T::TOP_K) next_key = take_column();
  }

  DEVICE static Band rows(const void* address, bool exists, bool is_narrow) {
    const u64 own = exists ? (u64)address : 0;
    const u32 lane = threadIdx.x % 32;
    if (is_narrow) return {Band::NARROW_ROWS, {__shfl_sync(FULL_WARP, own, lane / 4)}};
    return {Band::ROWS,
            {__shfl_sync(FULL_WARP, own, lane / 8), __shfl_sync(FULL_WARP, own, lane / 8 + 4)}};
  }

  DEVICE Band start_job(const Job& job) {
    kv_tiles = warp_uniform(job.kv_tiles), kv_offset = warp_uniform(job.kv_offset);
    column = warp_uniform(job.keys.begin), end = warp_uniform(job.keys.end);
    visible_end = T::TOP_K ? warp_uniform(job.visible_end) : NO_KEY;
    token = warp_uniform(job.queries.first_token);
    is_read_once = warp_uniform(job.combine < 0);  // work tiles may share their keys
    if (T::TOP_K) next_key = take_column();
    const JobRow<T> at(job, row());
    const u16* from = p.q + at.token(p, job) * p.q_token_stride + at.head * p.q_head_stride;
    return rows(from, at.exists, false);
  }

  // Rows with no key are zeros, as a probability of zero would not hide a NaN.
  DEVICE Band keys(int stage) const {
    const PagedCache& cache = is_values ? p.v_cache : p.k_cache;
    const bool exists = (u32)block < (u32)cache.blocks;
    const u32 offset = offset_in_block<T>(key);
    if (T::TOP_K) ((u8*)&shared.seen_keys[stage])[band] = __ballot_sync(FULL_WARP, is_seen(key));
    if (T::USES_TMA && __all_sync(FULL_WARP, exists)) {
      return {Band::BOX, {(u32)block, offset}, is_read_once, is_values};
    }
    const char* from = cache.data + kv_head_of_cta<T>() * cache.head_bytes;
    return rows(from + (u32)block * cache.block_bytes + offset * cache.token_bytes, exists, T::NARROW);
  }

  DEVICE Band next(int stage) {
    Band found;
    if (kv_tiles) {
      found = keys(stage);
      if (!T::LATENT && (is_values = !is_values)) return found;
      --kv_tiles;
    } else {
      if (job_index == warp_uniform(shared.num_jobs)) return {Band::NOTHING};
      found = start_job(shared.jobs[job_index++]);
    }
    look_up_next_row();
    return found;
  }
};

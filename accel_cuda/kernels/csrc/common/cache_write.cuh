// Stores new keys and values in a paged cache (vLLM's reshape_and_cache). It needs only sm_75.
#pragma once

#include "common/ptx.cuh"
#include "generated/cache_write_params.cuh"

// A CTA copies one token, in chunks of 16 bytes. `Config` is written by cache_write.py.
template <class Config>
DEVICE void write_cache(const CacheWriteParams& p) {
  constexpr int CHUNKS = Config::KEY_CHUNKS + Config::VALUE_CHUNKS;
  pdl_launch_dependents();
  pdl_wait();
  const i64 at = blockIdx.x * p.slot_stride;
  const i64 slot = p.slots_are_int64 ? ((const i64*)p.slots)[at] : ((const int*)p.slots)[at];
  if (slot < 0 || slot >= p.num_slots) return;
  const u32 block = (u32)slot / Config::BLOCK_SIZE, offset = (u32)slot % Config::BLOCK_SIZE;
  for (u32 i = threadIdx.x; i < p.kv_heads * CHUNKS; i += Config::THREADS) {
    const u32 head = i / CHUNKS, chunk = i % CHUNKS;
    const bool is_key = chunk < Config::KEY_CHUNKS;
    const NewRows& rows = is_key ? p.k : p.v;
    const CacheStrides& cache = is_key ? p.key_strides : p.value_strides;
    const i64 from = blockIdx.x * rows.token_stride + head * rows.head_stride;
    const i64 to = block * cache.block + offset * cache.token + head * cache.head;
    const u32 column = is_key ? chunk : chunk - Config::KEY_CHUNKS;
    ((uint4*)(rows.cache + to * Config::ELEMENT_BYTES))[column] =
        ((const uint4*)(rows.source + from * Config::ELEMENT_BYTES))[column];
  }
}

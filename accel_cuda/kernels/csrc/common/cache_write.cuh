// Stores new keys and values in a paged cache (vLLM's reshape_and_cache), and quantises them if it
// has 8 bits. It needs only sm_75.
#pragma once

#include "common/eight_bits.cuh"
#include "generated/cache_write_params.cuh"

// The element types of new rows, in the order of cache_write.py's ROW_TYPES.
enum RowType { AS_STORED, FP16_ROWS, BF16_ROWS, FP32_ROWS, FP64_ROWS };

// Quantises the eight elements at `from`, bit for bit as accel.attn.quantize does.
template <class Config, class Element, class ToReal>
DEVICE uint2 quantize(const Element* from, float scale, ToReal to_real) {
  struct alignas(16) Elements {
    Element at[8];
  } const elements = *(const Elements*)from;
  u32 words[2] = {};
  UNROLL for (int i = 0; i < 8; ++i) {
    const auto x = to_real(elements.at[i]) / scale;
    words[i / 4] |= (Config::INT8_CACHE ? round_to_int8(x) : round_to_fp8(x)) << i % 4 * 8;
  }
  return {words[0], words[1]};
}

template <class Config>
DEVICE uint2 quantize(const u8* rows, i64 at, int row_type, float scale) {
  auto itself = [](auto x) { return x; };
  if (row_type == AS_STORED) return *(const uint2*)(rows + at);
  if (row_type == FP32_ROWS) return quantize<Config>((const float*)rows + at, scale, itself);
  if (row_type == FP64_ROWS) return quantize<Config>((const double*)rows + at, scale, itself);
  return quantize<Config>((const u16*)rows + at, scale, [&](u16 x) {
    return row_type == BF16_ROWS ? bf16_to_float(x) : fp16_to_float(x);
  });
}

// A CTA stores one token, in chunks of 16 bytes, or of 8 if it quantises. `Config` is written by
// cache_write.py.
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
    if constexpr (Config::QUANTIZED) {
      const float scale = rows.scale[head * rows.scale_stride];
      ((uint2*)(rows.cache + to))[column] =
          quantize<Config>(rows.source, from + 8 * column, p.row_type, scale);
    } else {
      ((uint4*)(rows.cache + to * Config::ELEMENT_BYTES))[column] =
          ((const uint4*)(rows.source + from * Config::ELEMENT_BYTES))[column];
    }
  }
}

// The tile kernel's sizes, and what its warps share.
#pragma once

#include "common/mask.cuh"
#include "common/traits.cuh"
#include "sm90/pipeline.cuh"

// An element type of 16 bits, for `pack`, `to_float` and the WGMMAs.
template <bool IS_BF16>
struct Element {
  static constexpr bool BF16 = IS_BF16;
};
using Half = Element<false>;

template <class Config>
struct TileTraits : AttentionTraits<Config> {
  using Base = AttentionTraits<Config>;
  static constexpr int TILE_ROWS = 64 * Config::WARPGROUPS;
  static constexpr int TILE_TOKENS = TILE_ROWS / Config::GROUP;
  // If not, the output leaves through the Q tile, which must then hold either.
  static constexpr bool FREES_Q_EARLY = Config::HAS_OUT_PANELS || Config::FP8_PV;
  static constexpr int Q_PANELS =
      Config::HAS_OUT_PANELS || Base::K_PANELS > Base::V_PANELS ? Base::K_PANELS : Base::V_PANELS;
  static constexpr int Q_PANEL_BYTES = TILE_ROWS * 128, KV_PANEL_BYTES = Config::TILE_KEYS * 128;
  // P V takes whole panels, but for the common sizes that would waste most of their second.
  static constexpr int OUT_REGISTERS =
      Base::V_PANELS == 2 && Config::VALUE_HEAD_SIZE <= 96 && !Config::FP8_PV
          ? (Config::VALUE_HEAD_SIZE + 15) / 16 * 8
          : Base::V_PANELS * 32;
  static constexpr bool QUANTIZED = Config::CACHE_BYTES == 1;
  static constexpr bool WIDENS_KEYS = QUANTIZED && !Config::QK_8_BIT;
  static constexpr bool CONVERTS_FP8 = true;  // `widen` may use the instruction
  // In shared memory, where a panel has 128 bytes of each row.
  static constexpr int K_TILE_BYTES =
      (Config::QK_8_BIT ? (Base::K_PANELS + 1) / 2 : Base::K_PANELS) * KV_PANEL_BYTES;
  static constexpr int V_TILE_BYTES = (Config::FP8_PV ? 1 : Base::V_PANELS) * KV_PANEL_BYTES;
  // Of the 16-bit WGMMAs. Bytes widen to fp16 the fastest.
  using Operand = Element<Config::BF16 && !QUANTIZED>;
  static constexpr int RESCALE_THRESHOLD = Config::FP8_PV ? 3 : Operand::BF16 ? 24 : 14;
  // Of Q K^T, each for 32 bytes of a row. The first few may take Q from registers, which relieves
  // shared memory. That pays with two warpgroups' registers to spare, or beside a gather or a
  // widener.
  static constexpr int QK_STEPS = Config::QK_8_BIT ? (Base::QK_MMAS + 1) / 2 : Base::QK_MMAS;
  static constexpr bool HOLDS_ALL_STEPS =
      Config::SPARSE_BLOCK && Base::K_PANELS <= 2 && Base::V_PANELS <= 2;
  static constexpr bool HOLDS_TWO_STEPS =
      (Config::SMALL_BLOCKS || QUANTIZED) && Config::WARPGROUPS == 3 && QK_STEPS >= 2;
  static constexpr int HELD_STEPS = HOLDS_ALL_STEPS ? QK_STEPS : HOLDS_TWO_STEPS ? 2 : 0;
  // In KV tiles: enough to hide the latency of claiming a job, and of reading its block mask.
  static constexpr int CLAIM_AHEAD = Config::SPARSE_BLOCK ? 4 : 2;
  static constexpr int DECODE_TOKENS = 4;  // up to which no other job reads the same keys
  // What fills a K or V tile: each lane's `cp_async` copies, or one lane's TMA loads.
  static constexpr int LOAD_ARRIVALS = Config::SMALL_BLOCKS ? 32 : 1;
};

// A `WorkTile` for one KV head, with what the tile scheduler has derived from it.
struct alignas(16) Job : QueryTile {
  KeyRange keys;            // that any of its queries sees
  int first_key, kv_tiles;  // of the first KV tile to be taken, and how many there are
  int kv_offset, kv_head, combine, split;
  int masked_from;               // `GivenMask::first_key`
  int suspends, resumes;         // the staggered job whose first part it is, or whose rest; or -1
  int stored_boxes;              // if not 0, the consumers leave the output to TMA, in so many
  float key_scale, value_scale;  // of an 8-bit cache
};

// Of 64 rows. A warpgroup takes each.
template <class T>
DEVICE u32 slices_of(const Job& job) {
  return (u32)(job.tokens * T::GROUP + 63) / 64;
}

template <class T>
struct SharedStorage {
  char q[T::Q_STAGES][T::Q_PANELS * T::Q_PANEL_BYTES];
  char k[T::KV_STAGES][T::K_TILE_BYTES];
  char v[T::KV_STAGES][T::V_TILE_BYTES];
  char out[T::HAS_OUT_PANELS ? T::TILE_ROWS * 128 : 16];
  Job jobs[T::JOB_STAGES];
  u32 kv_tile_bits[T::JOB_STAGES][T::KV_TILE_WORDS];  // if block-sparse: those that each job takes
  Pipeline<T::JOB_STAGES> job_pipeline;
  Pipeline<T::Q_STAGES> q_pipeline;
  Pipeline<T::KV_STAGES> k_pipeline, v_pipeline;
  Barrier wants_job;
  Pipeline<T::SLOTS> slot_pipeline;  // of an 8-bit cache
};

// What follows `SharedStorage`: the wideners' slots, or the totals of an fp8 output.
template <class T>
DEVICE u32 spare_memory(const SharedStorage<T>& shared) {
  return smem_address(&shared) + (sizeof(shared) + 1023) / 1024 * 1024;
}

DEVICE void smem_store_16_bytes(u32 to, uint4 x) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(x.x), "r"(x.y), "r"(x.z),
               "r"(x.w)
               : "memory");
}

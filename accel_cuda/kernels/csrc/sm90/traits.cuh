// The tile kernel's sizes, and what its warps share.
#pragma once

#include "common/mask.cuh"
#include "common/traits.cuh"
#include "sm90/pipeline.cuh"

template <class Config>
struct TileTraits : AttentionTraits<Config> {
  using Base = AttentionTraits<Config>;
  static constexpr int TILE_ROWS = 64 * Config::WARPGROUPS;
  static constexpr int TILE_TOKENS = TILE_ROWS / Config::GROUP;
  // The output leaves through the Q tile, which must then hold either. But a lone Q tile must be
  // free for the next job sooner, so each warp then has a panel of its own for the output.
  static constexpr bool HAS_OUT_PANELS = Config::Q_STAGES == 1;
  static constexpr int Q_PANELS =
      HAS_OUT_PANELS || Base::K_PANELS > Base::V_PANELS ? Base::K_PANELS : Base::V_PANELS;
  static constexpr int Q_PANEL_BYTES = TILE_ROWS * 128, KV_PANEL_BYTES = Config::TILE_KEYS * 128;
  // P V takes whole panels, but for the common sizes that would waste most of their second.
  static constexpr int OUT_REGISTERS = Base::V_PANELS == 2 && Config::VALUE_HEAD_SIZE <= 96
                                           ? (Config::VALUE_HEAD_SIZE + 15) / 16 * 8
                                           : Base::V_PANELS * 32;
  // In KV tiles: enough to hide the latency of claiming a job, and of reading its block mask.
  static constexpr int CLAIM_AHEAD = Config::SPARSE_BLOCK ? 4 : 2;
  static constexpr int DECODE_TOKENS = 4;  // up to which no other job reads the same keys
  // What fills a K or V tile: each lane's `cp_async` copies, or one lane's TMA loads.
  static constexpr int KV_ARRIVALS = Config::SMALL_BLOCKS ? 32 : 1;
};

// A `WorkTile` for one KV head, with what the tile scheduler has derived from it.
struct alignas(16) Job : QueryTile {
  KeyRange keys;            // that any of its queries sees
  int first_key, kv_tiles;  // of the first KV tile to be taken, and how many there are
  int kv_offset, kv_head, combine, split;
  int masked_from;  // `GivenMask::first_key`
};

template <class T>
struct SharedStorage {
  char q[T::Q_STAGES][T::Q_PANELS * T::Q_PANEL_BYTES];
  char k[T::KV_STAGES][T::K_PANELS * T::KV_PANEL_BYTES];
  char v[T::KV_STAGES][T::V_PANELS * T::KV_PANEL_BYTES];
  char out[T::HAS_OUT_PANELS ? T::TILE_ROWS * 128 : 16];
  Job jobs[T::JOB_STAGES];
  u32 kv_tile_bits[T::JOB_STAGES][T::KV_TILE_WORDS];  // if block-sparse: those that each job takes
  Pipeline<T::JOB_STAGES> job_pipeline;
  Pipeline<T::Q_STAGES> q_pipeline;
  Pipeline<T::KV_STAGES> k_pipeline, v_pipeline;
  Barrier wants_job;
};

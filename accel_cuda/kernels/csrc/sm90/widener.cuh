// Where a producer's loads go: straight into a K or V tile, or through a widener.
#pragma once

#include "sm90/traits.cuh"

// Tells a load where to put a KV tile, and which barrier to complete.
struct Destination {
  u32 tile;
  Barrier& full;
};

template <class T, bool VALUES>
struct KvStages {
  SharedStorage<T>& shared;
  PipelineState<T::KV_STAGES> state;

  DEVICE Destination acquire() {
    Pipeline<T::KV_STAGES>& pipeline = VALUES ? shared.v_pipeline : shared.k_pipeline;
    const u32 tile = smem_address(VALUES ? shared.v[state.stage] : shared.k[state.stage]);
    state.wait_empty(pipeline);
    return {tile, pipeline.full[state.stage]};
  }
  DEVICE void advance() { state.advance(); }
  DEVICE void await_job(PipelineState<T::JOB_STAGES>& jobs) { jobs.wait_full(shared.job_pipeline); }
};

// Four bytes of a cache in fp16, which holds them exactly.
template <class T>
DEVICE uint2 widen_word(u32 bytes) {
  uint2 pairs;
  if constexpr (T::INT8_CACHE) {  // as a mantissa, the byte plus 128 adds to 1024
    bytes ^= 0x80808080;
    asm("sub.f16x2 %0, %2, %4; sub.f16x2 %1, %3, %4;"
        : "=&r"(pairs.x), "=r"(pairs.y)
        : "r"(__byte_perm(bytes, 0x64, 0x4140)), "r"(__byte_perm(bytes, 0x64, 0x4342)),
          "r"(0x64806480));
  } else {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %2;\n"
        "cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high;}"
        : "=r"(pairs.x), "=r"(pairs.y)
        : "r"(bytes));
  }
  return pairs;
}

// An 8-bit cache's KV tiles land in a ring of slots. When the warp that loads them needs a slot,
// it widens the oldest into a stage.
template <class T, bool VALUES>
struct Widener {
  static constexpr int PANELS = VALUES ? T::V_PANELS : T::K_PANELS;
  static constexpr int SLOT_BYTES = (PANELS + 1) / 2 * T::KV_PANEL_BYTES;

  KvStages<T, VALUES> stages;
  u32 loaded = 0, widened = 0;  // KV tiles

  DEVICE Widener(SharedStorage<T>& shared) : stages{shared} {
    if (lane_id() < T::SLOTS) slot(lane_id()).full.init(T::LOAD_ARRIVALS);
    fence_proxy_async(), __syncwarp();
  }

  DEVICE Destination slot(u32 kv_tile) const {
    constexpr int V_SLOT_BYTES = (T::V_PANELS + 1) / 2 * T::KV_PANEL_BYTES;
    const u32 ring = spare_memory(stages.shared) + (VALUES ? 0 : T::SLOTS * V_SLOT_BYTES);
    const u32 index = kv_tile % T::SLOTS;
    return {ring + index * SLOT_BYTES, stages.shared.landed[VALUES][index]};
  }

  DEVICE Destination acquire() {
    if (loaded - widened == T::SLOTS) widen_oldest();
    return slot(loaded);
  }
  DEVICE void advance() { ++loaded; }

  // The ring may stay filled only if more loads follow at once, as the consumers wait for it.
  DEVICE void await_job(PipelineState<T::JOB_STAGES>& jobs) {
    SharedStorage<T>& shared = stages.shared;
    NO_UNROLL while (loaded != widened) {
      const bool has_job = shared.job_pipeline.full[jobs.stage].has_completed(jobs.phase);
      if (has_job && shared.jobs[jobs.stage].kv_tiles) break;
      widen_oldest();
    }
    stages.await_job(jobs);
  }

  // A quarter warp takes one chunk of eight rows, which the swizzle spreads over all banks. Each
  // load is issued a few chunks before its turn.
  DEVICE void widen_oldest() {
    constexpr int CHUNKS = 8 * PANELS, AHEAD = 4;
    const u32 row = (u32)lane_id() % 8, quarter = (u32)lane_id() / 8;
    const Destination source = slot(widened);
    source.full.wait(widened++ / T::SLOTS % 2);
    const u32 from = swizzled(source.tile, 0, row, quarter);
    auto load = [&](int i) {
      const int offset = i / 16 * T::KV_PANEL_BYTES + i % 8 * 1024;
      return smem_load_16_bytes((from ^ i / 8 % 2 * 64) + offset);
    };
    uint4 chunks[AHEAD];
    UNROLL for (int i = 0; i < AHEAD; ++i) chunks[i] = load(i);
    const Destination stage = stages.acquire();
    const u32 to = swizzled(stage.tile, 0, row, 2 * quarter);
    UNROLL for (int i = 0; i < CHUNKS; ++i) {
      const uint4 x = chunks[i % AHEAD];
      const uint2 wide[] = {widen_word<T>(x.x), widen_word<T>(x.y), widen_word<T>(x.z),
                            widen_word<T>(x.w)};
      if (i + AHEAD < CHUNKS) chunks[i % AHEAD] = load(i + AHEAD);
      smem_store_16_bytes(to + i * 1024, {wide[0].x, wide[0].y, wide[1].x, wide[1].y});
      smem_store_16_bytes((to ^ 16) + i * 1024, {wide[2].x, wide[2].y, wide[3].x, wide[3].y});
    }
    stage.full.arrive_as_warp();
    stages.advance();
  }
};

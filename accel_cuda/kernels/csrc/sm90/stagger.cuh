// Stream-K for the tile kernel. Of n staggered jobs, job i is suspended after i / n of its keys.
// The rests are the launch's last jobs, and as they get ever shorter, all CTAs end together.
#pragma once

#include "common/softmax.cuh"
#include "sm90/kv_tiles.cuh"

// Counts the warps of a suspended job that have saved their state. A set's first counts claims.
template <class T>
DEVICE u32* saved_warps(const TileParams& p, int job) {
  return counters<T>[p.counter_set] + 1 + job;
}

// Leaves the job the keys before its cut, or those after it. There may be none before it.
template <class T>
DEVICE void cut_job(Job& job, u32 index, u32 staggered, bool is_rest) {
  KeyRange& keys = job.keys;
  const int first_key = first_loaded_key<T>(keys);
  const u32 before = (u32)max(keys.end - first_key, 0) / T::TILE_KEYS * index / staggered;
  const int cut = first_key + before * T::TILE_KEYS;
  if (!before) job.tokens *= is_rest;
  else if (is_rest) keys.begin = cut, job.resumes = index;
  else keys.end = cut, job.suspends = index, job.value_scale = 1.f;  // the rest applies it
}

// The first part was claimed earlier, so a CTA that is running has it, and the wait will end.
template <class T>
DEVICE void wait_until_saved(const TileParams& p, const Job& job) {
  u32* counter = saved_warps<T>(p, job.resumes);
  const u32 warps = 4 * slices_of<T>(job);
  if (lane_id() == 0) {
    for (u32 saved = 0; saved != warps;) {
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(saved) : "l"(counter) : "memory");
    }
    *counter = 0;
  }
  __syncwarp();
}

// A warp's output and softmax, as its registers hold them, while their job is suspended.
template <class T>
struct SavedState {
  static constexpr int CHUNKS = T::OUT_REGISTERS / 4;
  using Output = float[T::OUT_REGISTERS];

  static DEVICE float4* chunks_of(const TileParams& p, int job, u32 warp_row) {
    return p.saved_states + ((job * T::TILE_ROWS + warp_row) / 16 * (CHUNKS + 1) * 32 + lane_id());
  }

  static DEVICE void save(const TileParams& p, int job, u32 warp_row, const Output& out,
                          const OnlineSoftmax<T>& softmax) {
    float4* to = chunks_of(p, job, warp_row);
    to[0] = {softmax.row_max[0], softmax.row_max[1], softmax.row_sum[0], softmax.row_sum[1]};
    UNROLL for (int i = 0; i < CHUNKS; ++i) {
      to[32 * (i + 1)] = {out[4 * i], out[4 * i + 1], out[4 * i + 2], out[4 * i + 3]};
    }
    __syncwarp();
    if (lane_id() != 0) return;
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(saved_warps<T>(p, job))
                 : "memory");
  }

  static DEVICE void load(const TileParams& p, int job, u32 warp_row, Output& out,
                          OnlineSoftmax<T>& softmax) {
    const float4* from = chunks_of(p, job, warp_row);
    const float4 stats = __ldcg(from);
    softmax.row_max[0] = stats.x, softmax.row_max[1] = stats.y;
    softmax.row_sum[0] = stats.z, softmax.row_sum[1] = stats.w;
    UNROLL for (int i = 0; i < CHUNKS; ++i) {
      const float4 x = __ldcg(from + 32 * (i + 1));
      out[4 * i] = x.x, out[4 * i + 1] = x.y, out[4 * i + 2] = x.z, out[4 * i + 3] = x.w;
    }
  }
};

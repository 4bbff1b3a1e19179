// How a step's work is divided. The CTAs form groups, which have one for each KV head and each slice
// of 64 query rows. A graph may replay any step, so the kernels work this out from the work list.
#pragma once

#include "sm90/latent/storage.cuh"

template <class T>
struct Division {
  bool is_listed;  // in work tiles; else by stream-K, or by token if there are key indices
  int tokens;      // the most that a job has, unless listed
  u32 slices, groups;

  DEVICE Division(const LatentParams& p) {
    const WorkListHeader& header = header_of(p);
    is_listed = !T::TOP_K && !header.range_tiles;
    // Only a step past its plan's capacity has more queries than fit.
    tokens = T::TOP_K || is_listed ? 1 : max(min(header.max_queries, p.stream_tokens), 1);
    slices = ceil_div(tokens * T::GROUP, TILE);
    groups = p.ctas / (slices * T::KV_HEADS);
  }

  DEVICE u32 group() const { return blockIdx.x / T::KV_HEADS / slices; }
  DEVICE u32 slice() const { return blockIdx.x / T::KV_HEADS % slices; }
};

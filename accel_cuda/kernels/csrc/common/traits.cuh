// What every attention kernel knows at compile time. Templates call such a type `T`.
#pragma once

#include "common/ptx.cuh"

// `Config` is written by a subclass of the host's `AttentionTraits`, which explains its members.
template <class Config>
struct AttentionTraits : Config {
  static constexpr int K_PANELS = (Config::HEAD_SIZE + 63) / 64;
  static constexpr int V_PANELS = (Config::VALUE_HEAD_SIZE + 63) / 64;
  static constexpr int QK_MMAS = (Config::HEAD_SIZE + 15) / 16;  // each takes 16 columns
  static constexpr int QUADS = Config::VALUE_HEAD_SIZE / 4;      // float4s in a row of output
  // Probabilities stay below 2 to this power, which the element type must hold.
  static constexpr int RESCALE_THRESHOLD = Config::BF16 ? 24 : 14;
};

// Launches that may run at once use different sets. Each counter wraps to zero as a launch ends.
template <class T>
__device__ u32 counters[T::COUNTER_SETS][T::COUNTERS];

// The entry point of Hopper's decode kernel. The host defines `Config` before this file.

#include "sm90/decode_loader.cuh"

template <class T>
DEVICE void run(const DecodeParams& p) {
  if constexpr (T::BOX_KEYS == 1) run_decode_kernel<T, GatherLoader<T>>(p);
  else run_decode_kernel<T, TmaLoader<T>>(p);
}

__device__ u32 arrivals[Config::COUNTER_SETS][Config::COUNTERS];

extern "C" __global__ void __launch_bounds__(32 * Config::DECODE_WARPS, 1)
    decode(const __grid_constant__ DecodeParams p) {
  run<DecodeTraits<Config>>(p);
}

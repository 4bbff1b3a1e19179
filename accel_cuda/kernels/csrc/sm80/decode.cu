// The entry point of the decode kernel for any card. The host defines `Config` before this file.

#include "common/decode.cuh"
#include "generated/sm80_decode_params.cuh"

using Traits = DecodeTraits<Config>;

__device__ u32 arrivals[Config::COUNTER_SETS][Config::COUNTERS];

extern "C" __global__ void __launch_bounds__(32 * Config::DECODE_WARPS, 1)
    decode(const __grid_constant__ DecodeParams p) {
  run_decode_kernel<Traits, GatherLoader<Traits>>(p);
}

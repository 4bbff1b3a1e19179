// The decode kernel's entry point. The host defines `Config` before this file.

#include "sm90/decode.cuh"

extern "C" __global__ void __launch_bounds__(32 * Config::DECODE_WARPS, 1)
    decode(const __grid_constant__ DecodeParams p) {
  run_decode_kernel<AttentionTraits<Config>>(p);
}

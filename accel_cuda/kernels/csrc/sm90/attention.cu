// The entry points of the tile kernel, its combine and its quantiser. The host defines `Config` and
// FP8_PRODUCTS before this file.

#include "common/combine.cuh"
#include "sm90/quantize.cuh"
#include "sm90/tile_kernel.cuh"

using Traits = TileTraits<Config>;

extern "C" __global__ void __launch_bounds__(128 * (Traits::WARPGROUPS + 1), 1)
    attend(const __grid_constant__ TileParams p) {
  run_tile_kernel<Traits>(p);
}

// A fifth CTA on each SM hides more latency. With other head sizes, its registers would spill.
constexpr int SIZE = Traits::VALUE_HEAD_SIZE;
constexpr int COMBINE_CTAS = SIZE == 64 || SIZE == 128 || SIZE == 256 ? 5 : 4;

extern "C" __global__ void __launch_bounds__(128, COMBINE_CTAS)
    combine(const __grid_constant__ CombineParams p) {
  pdl_launch_dependents();
  if (Traits::PAGED && !p.swizzle_heads && header_of(p).range_tiles) {
    return leave_idle_launch(p.is_bypassed);  // the decode kernel takes this step
  }
  pdl_wait();
  combine_splits<Traits>(p);
  if (Traits::PAGED) clear_padding<Traits>(p, header_of(p).first_token, header_of(p).end_token);
}

#if FP8_PRODUCTS
extern "C" __global__ void __launch_bounds__(QUANTIZE_THREADS, 4)
    measure(const __grid_constant__ QuantizeParams p) {
  pdl_launch_dependents();
  pdl_wait();
  measure_part<Traits>(p);
}

extern "C" __global__ void __launch_bounds__(QUANTIZE_THREADS, 3)
    quantize(const __grid_constant__ QuantizeParams p) {
  pdl_launch_dependents();
  pdl_wait();
  quantize_part<Traits>(p);
}
#endif

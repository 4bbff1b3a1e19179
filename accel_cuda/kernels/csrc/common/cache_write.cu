// The entry point. The host defines `Config` before this file.

#include "common/cache_write.cuh"

extern "C" __global__ void __launch_bounds__(Config::THREADS)
    cache_write(const __grid_constant__ CacheWriteParams p) {
  write_cache<Config>(p);
}

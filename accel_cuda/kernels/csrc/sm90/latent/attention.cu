// The entry points of latent attention. The host defines `Config` before this file.

#include "sm90/latent/combine.cuh"
#include "sm90/latent/scores.cuh"
#include "sm90/latent/values.cuh"

struct Traits : AttentionTraits<Config> {
  static constexpr bool NARROW = CACHE_BYTES == 1, CONVERTS_FP8 = true;
  static constexpr int HEADS = KV_HEADS * GROUP;
};

static_assert(sizeof(LatentStorage) <= Traits::SHARED_BYTES, "traits.py sizes shared memory");

extern "C" __global__ void __launch_bounds__(384, 1)
    attend(const __grid_constant__ LatentParams p) {
  extern __shared__ __align__(1024) char memory[];
  LatentStorage& shared = *(LatentStorage*)memory;
  const u32 warp = warp_uniform(threadIdx.x / 32);
  if (warp == 1) prefetch_work_list(p);
  if (warp == 2) prefetch_block_table(p);
  if (threadIdx.x == 96) {
    if (Traits::USES_TMA) prefetch_tensor_map(p.k_map);
    if (Traits::USES_TMA && !Traits::LATENT) prefetch_tensor_map(p.v_map);
    for (int i = 0; i < STAGES; ++i) shared.full[i].init(8);
    shared.handover.init(128, 8);
    fence_proxy_async();
  }
  pdl_wait();
  pdl_launch_dependents();  // only now, so that the combine kernel may read the list at once
  if (warp < 4) {  // each warpgroup starts with 168 registers
    asm volatile("setmaxnreg.inc.sync.aligned.u32 184;");
    ScoreWarps<Traits>{p, shared}.run();
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 160;");
    ValueWarps<Traits>{p, shared, warp - 4}.run();
  }
}

extern "C" __global__ void __launch_bounds__(Traits::COMBINE_THREADS, Traits::COMBINE_CTAS_PER_SM)
    combine(const __grid_constant__ LatentParams p) {
  pdl_launch_dependents();
  const WorkListHeader header = header_of(p);
  const Division<Traits> division(p);
  const int pairs = division.groups > 1 ? division.groups * division.tokens : 0;
  pdl_wait();
  combine_partials<Traits>(p, division.is_listed, division.is_listed ? header.num_combines : pairs);
  clear_padding<Traits>(p, header.first_token, header.end_token);
}

// The tile kernel: persistent and warp-specialized, with one CTA on each SM.
#pragma once

#include "sm90/fp8_mainloop.cuh"
#include "sm90/tile_scheduler.cuh"
#include "sm90/widener.cuh"

template <class T>
DEVICE void init_kv(Pipeline<T::KV_STAGES>& pipeline, const TensorMap& map, bool is_widened) {
  if (!T::SMALL_BLOCKS) prefetch_tensor_map(map);
  pipeline.init(is_widened ? 2 : T::LOAD_ARRIVALS, 4 * T::WARPGROUPS);
}

template <class T>
DEVICE void run_tile_kernel(const TileParams& p) {
  static_assert(sizeof(SharedStorage<T>) <= T::SHARED_BYTES, "traits.py sizes shared memory");
  constexpr int CONSUMER_WARPS = 4 * T::WARPGROUPS;
  // A gather needs registers for its addresses, or each copy waits for the one before it to issue.
  // Each of three consumer warpgroups can lend some. Four would spill. Widening needs them too.
  constexpr int LENT = T::QUANTIZED || (T::SMALL_BLOCKS && T::WARPGROUPS == 3) ? 8 : 0;
  constexpr int PRODUCER_REGISTERS = (T::WARPGROUPS == 2 ? 40 : 32) + T::WARPGROUPS * LENT;
  constexpr int CONSUMER_REGISTERS =
      (T::WARPGROUPS == 2 ? 232 : T::WARPGROUPS == 3 ? 160 : 112) - LENT;
  extern __shared__ __align__(1024) char memory[];
  SharedStorage<T>& shared = *(SharedStorage<T>*)memory;
  const int warp = warp_uniform(threadIdx.x / 32);
  if (!T::QUANTIZED) pdl_launch_dependents();
  if (!T::DENSE && warp == 4) prefetch_work_list(p);
  if (T::PAGED && warp == 5) prefetch_block_table(p);
  // The count can be read this early, as the scheduler lets no kernel start before it has ended.
  if (T::PAGED && !p.swizzle_heads && !header_of(p).num_work_tiles) {
    return leave_idle_launch(p.is_bypassed);
  }
  u32 ctas = gridDim.x;
  if (T::QUANTIZED && !p.swizzle_heads && header_of(p).tile_ctas) {
    ctas = min(ctas, header_of(p).tile_ctas);
  }
  if (blockIdx.x >= ctas) return;  // the decode kernel gets this SM
  if (lane_id() == 0) {
    if (warp == 0) shared.job_pipeline.init(1, CONSUMER_WARPS + 3), shared.wants_job.init(1);
    if (warp == 1) init_kv<T>(shared.k_pipeline, p.k_map, T::WIDENS_KEYS);
    if (warp == 2) init_kv<T>(shared.v_pipeline, p.v_map, T::QUANTIZED);
    if (warp == 3) prefetch_tensor_map(p.q_map), shared.q_pipeline.init(32, CONSUMER_WARPS);
    if (T::PRODUCER_STORES && warp == 6) prefetch_tensor_map(p.out_map);
    constexpr int SLOT_ARRIVALS = (1 + T::WIDENS_KEYS) * T::LOAD_ARRIVALS;
    if (T::QUANTIZED && warp == 4) shared.slot_pipeline.init(SLOT_ARRIVALS, 2);
    fence_proxy_async();
  }
  __syncthreads();
  pdl_wait();
  if (T::QUANTIZED) pdl_launch_dependents();  // a decode kernel beside this one will not wait
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
    if (warp == 0) schedule_jobs(p, shared, ctas);
    else if constexpr (T::QUANTIZED) produce_widened(p, shared, warp);
    else if (warp == 1) produce_kv<T, false>(p, shared);
    else if (warp == 2) produce_kv<T, true>(p, shared);
    else produce_q(p, shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));
    const Consumer<T> consumer{p, shared, warp / 4 - 1, warp % 4};
    if constexpr (T::FP8_PV) consume_jobs(Fp8Consumer<T>{consumer}, shared);
    else consume_jobs(consumer, shared);
  }
}

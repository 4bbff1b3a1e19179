// The mbarrier, and a pipeline of stages that a producer fills and consumers release.
#pragma once

#include "common/ptx.cuh"

struct Barrier {
  u64 state;

  DEVICE u32 address() const { return smem_address(this); }
  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }
  DEVICE void arrive_as_warp() {
    __syncwarp();
    if (lane_id() == 0) arrive();
  }
  DEVICE void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }
  DEVICE void expect_tx(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }
  // Keeps the phase open until this thread's earlier `cp_async` copies have landed.
  DEVICE void expect_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }
  // One of the phase's arrivals, made when this thread's earlier `cp_async` copies have landed.
  DEVICE void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }
  DEVICE bool is_complete(int phase) {
    u32 is_done;
    asm volatile(
        "{.reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;"
        "selp.u32 %0, 1, 0, done;}"
        : "=r"(is_done)
        : "r"(address()), "r"(phase)
        : "memory");
    return is_done;
  }
  DEVICE void wait(int phase) {
    asm volatile(
        "{.reg .pred done;\n"
        "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra AGAIN;}" ::"r"(address()),
        "r"(phase)
        : "memory");
  }
};

template <int STAGES>
struct Pipeline {
  Barrier full[STAGES], empty[STAGES];

  // Every lane of a consumer arrives, since racecheck credits an arrival to that lane alone.
  DEVICE void init(int arrivals, int consumer_warps) {
    for (int i = 0; i < STAGES; ++i) full[i].init(arrivals), empty[i].init(32 * consumer_warps);
  }
};

// One warp's place in a pipeline.
template <int STAGES>
struct PipelineState {
  int stage = 0, phase = 0;

  DEVICE void wait_full(Pipeline<STAGES>& pipeline) { pipeline.full[stage].wait(phase); }
  DEVICE void wait_next_full(Pipeline<STAGES>& pipeline) const {
    PipelineState next = *this;
    next.advance(), next.wait_full(pipeline);
  }
  DEVICE bool is_full(Pipeline<STAGES>& pipeline) {
    return pipeline.full[stage].is_complete(phase);
  }
  DEVICE void wait_empty(Pipeline<STAGES>& pipeline) { pipeline.empty[stage].wait(phase ^ 1); }
  DEVICE void advance() {
    if constexpr (STAGES == 4) phase ^= (stage + 1u) / STAGES, stage = (stage + 1u) % STAGES;
    else if (++stage == STAGES) stage = 0, phase ^= 1;
  }
  DEVICE void release(Pipeline<STAGES>& pipeline) {
    pipeline.empty[stage].arrive();
    advance();
  }
};

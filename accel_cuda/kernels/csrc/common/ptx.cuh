// Basic types, and the PTX instructions of sm_80. Shared memory is addressed in 32 bits.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define INF __int_as_float(0x7f800000)

constexpr u32 FULL_WARP = 0xffffffff;
constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;

DEVICE int lane_id() { return threadIdx.x % 32; }
DEVICE u32 smem_address(const void* shared) { return __cvta_generic_to_shared(shared); }

// Tells the compiler that all lanes hold this value, so that it can use a uniform register.
DEVICE int warp_uniform(int value) { return __shfl_sync(FULL_WARP, value, 0); }

// Programmatic dependent launch (PDL): from sm_90, a kernel may start before the previous one
// ends. Until `pdl_wait`, it must touch no memory that a kernel writes.
#if __CUDA_ARCH__ >= 900
DEVICE void pdl_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
#else
DEVICE void pdl_launch_dependents() {}
DEVICE void pdl_wait() {}
#endif

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Rounds two floats to the kernel's element type.
template <class T>
DEVICE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (T::BF16) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float bf16_to_float(u16 element) { return __uint_as_float((u32)element << 16); }

DEVICE float fp16_to_float(u16 element) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(element));
  return wide;
}

template <class T>
DEVICE float to_float(u16 element) {
  return T::BF16 ? bf16_to_float(element) : fp16_to_float(element);
}

// Copies 16 bytes. Unless `is_valid`, it reads nothing and stores zeros.
DEVICE void cp_async(u32 to, const void* from, bool is_valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(is_valid ? 16 : 0)
               : "memory");
}

// The same, for a warp that reads whole lines. L2 evicts lines that are read once first.
template <bool IS_READ_ONCE>
DEVICE void cp_async_line(u32 to, const void* from, bool is_valid) {
#define CP_ASYNC(SETUP, HINT, POLICY)                                                            \
  asm volatile("{.reg .pred ignored; .reg .b64 policy; setp.eq.u32 ignored, %2, 0;" SETUP        \
               "cp.async.cg.shared.global" HINT ".L2::128B [%0], [%1], 16, ignored" POLICY ";}" \
               ::"r"(to), "l"(from), "r"((u32)is_valid)                                          \
               : "memory")
  if constexpr (IS_READ_ONCE) {
    CP_ASYNC("createpolicy.fractional.L2::evict_first.b64 policy;", ".L2::cache_hint", ", policy");
  } else {
    CP_ASYNC("", "", "");
  }
#undef CP_ASYNC
}

// Closes a group of this thread's copies, which may be empty.
DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all groups but the latest PENDING.
template <int PENDING>
DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

DEVICE void prefetch_l2(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

DEVICE uint4 smem_load_16_bytes(u32 from) {
  uint4 x;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "r"(from)
               : "memory");
  return x;
}

DEVICE void smem_clear_16_bytes(u32 at) {
  asm volatile("st.shared.v4.b32 [%0], {0, 0, 0, 0};" ::"r"(at) : "memory");
}

// Loads four 8 x 8 matrices. Each lane gives the address of one row.
template <bool TRANSPOSED>
DEVICE uint4 ldmatrix(u32 from) {
  uint4 x;
  asm volatile(
      "{.reg .pred transposed; setp.ne.b32 transposed, %5, 0;\n"
      "@transposed ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];\n"
      "@!transposed ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];}"
      : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
      : "r"(from), "n"((int)TRANSPOSED)
      : "memory");
  return x;
}

// Adds the product of a 16 x 16 and a 16 x 8 matrix to the four registers at `d`.
template <class T>
DEVICE void mma(float* d, uint4 a, u32 b_low, u32 b_high) {
#define MMA(TYPE)                                                                     \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high))
  if constexpr (T::BF16) MMA("bf16");
  else MMA("f16");
#undef MMA
}

// `atomicInc`, after which the caller also sees what the earlier callers had written.
DEVICE u32 atomic_inc_acq_rel(u32* counter, u32 last) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(last)
               : "memory");
  return before;
}

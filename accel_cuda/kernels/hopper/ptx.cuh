// The instructions that C++ has no words for. Shared memory is addressed in 32 bits.

using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define INFINITE __int_as_float(0x7f800000)

constexpr u32 WHOLE_WARP = 0xffffffff;
constexpr float LOG2_E = 1.4426950408889634f, LN_2 = 0.6931471805599453f;

struct alignas(64) TensorMap {
  u64 opaque[16];
};

DEVICE int lane_id() { return threadIdx.x % 32; }
DEVICE u32 address(const void* shared) { return __cvta_generic_to_shared(shared); }

// For a value that all lanes have: tells the compiler so, and it uses the uniform registers.
DEVICE int uniform(int value) { return __shfl_sync(WHOLE_WARP, value, 0); }

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

DEVICE u32 pack(float low, float high) {
  u32 pair;
  asm("cvt.rn." ELEMENT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

DEVICE float widen(u16 element) {
  float wide;
  asm("cvt.f32." ELEMENT " %0, %1;" : "=f"(wide) : "h"(element));
  return wide;
}

// Our kernels may start before the one ahead of them ends. Until they have waited for it, they
// touch no memory that a kernel writes.
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

struct Barrier {
  u64 state;

  DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address(this)), "r"(arrivals));
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address(this)) : "memory");
  }
  DEVICE void arrive_as_warp() {
    __syncwarp();
    if (lane_id() == 0) arrive();
  }
  DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address(this)),
                 "r"(bytes)
                 : "memory");
  }
  DEVICE void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address(this)), "r"(bytes)
                 : "memory");
  }
  // Keeps the phase open until the thread's `copy_16_bytes` so far have landed.
  DEVICE void hold_for_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(address(this)) : "memory");
  }
  DEVICE void wait(int parity) {
    asm volatile(
        "{.reg .pred done;\n"
        "AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra AGAIN;}" ::"r"(address(this)),
        "r"(parity)
        : "memory");
  }
};

// Reads nothing and stores zeros unless `is_real`.
DEVICE void copy_16_bytes(u32 to, const void* from, bool is_real) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(is_real ? 16 : 0)
               : "memory");
}

DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The tensor copy engine. What lies outside the tensor arrives as zeros. The L2 cache gives up
// lines that are read once before any others.
DEVICE void copy_box(u32 to, const TensorMap& map, Barrier& done, int column, int inner, int middle,
                     int outer, bool is_read_once = false) {
  constexpr u64 EVICT_NORMAL = 0x1000ull << 48, EVICT_FIRST = 0x12f0ull << 48;
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(to),
      "l"(&map), "r"(address(&done)), "r"(column), "r"(inner), "r"(middle), "r"(outer),
      "l"(is_read_once ? EVICT_FIRST : EVICT_NORMAL)
      : "memory");
}

// True in one lane of the warp.
DEVICE bool elected() {
  u32 is_chosen;
  asm volatile("{.reg .pred p; elect.sync _|p, -1; selp.u32 %0, 1, 0, p;}" : "=r"(is_chosen));
  return is_chosen;
}

// Four of 8 x 8. Each lane gives the address of one row.
template <bool TRANSPOSED>
DEVICE uint4 load_matrices(u32 from) {
  uint4 x;
  asm volatile(
      "{.reg .pred turned; setp.ne.b32 turned, %5, 0;\n"
      "@turned ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];\n"
      "@!turned ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];}"
      : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
      : "r"(from), "n"((int)TRANSPOSED)
      : "memory");
  return x;
}

DEVICE void clear_16_bytes(u32 at) {
  asm volatile("st.shared.v4.b32 [%0], {0, 0, 0, 0};" ::"r"(at) : "memory");
}

// Adds one, or wraps from `most` to zero, and gives the count before. Who reads a count also
// sees what those who added to it had written.
DEVICE u32 count_in(u32* counter, u32 most) {
  u32 before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(most)
               : "memory");
  return before;
}

// One warp's product of 16 x 16 and 16 x 8.
DEVICE void add_product(float (&sums)[4], uint4 a, u32 b_low, u32 b_high) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT "." ELEMENT
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b_low), "r"(b_high));
}

DEVICE void prefetch_line(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

DEVICE void prefetch(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Lets the tensor cores see what ordinary stores and `copy_16_bytes` wrote.
DEVICE void fence_for_tensor_cores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

DEVICE void store_matrices(u32 to, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(a),
               "r"(b), "r"(c), "r"(d)
               : "memory");
}

DEVICE uint4 load_16_bytes(u32 from) {
  uint4 x;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "r"(from)
               : "memory");
  return x;
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Keeps the compiler from moving arithmetic on these registers across this point.
template <int N>
DEVICE void pin(float (&registers)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

DEVICE void wait_for_products() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

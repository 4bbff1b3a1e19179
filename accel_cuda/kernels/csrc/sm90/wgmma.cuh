// Warpgroup matrix multiply-accumulate (WGMMA): four warps multiply 64 rows, asynchronously.
#pragma once

#include "common/ptx.cuh"

DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Keeps the compiler from moving arithmetic on these registers across this point.
template <int N>
DEVICE void fence_operand(float (&registers)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

// Holds a tile's address, the bytes between its panels and its groups of 8 rows, and its swizzle.
DEVICE u64 smem_descriptor(u32 tile, int offset, int panel_bytes = 16) {
  u32 low = tile / 16 + (offset / 16 + (panel_bytes / 16 << 16));
  return (u64)(1024 / 16 | 1u << 30) << 32 | low;
}

// The instruction names each register of its accumulator, so macros write the lists.
#define REGISTERS_32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define REGISTERS_40 REGISTERS_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define REGISTERS_48 REGISTERS_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define REGISTERS_64 \
  REGISTERS_48 ", " \
  "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define REGISTERS_96 \
  REGISTERS_64 ", " \
  "%64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, " \
  "%80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define REGISTERS_128 \
  REGISTERS_96 ", " \
  "%96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, " \
  "%107, %108, %109, %110, %111, %112, %113, %114, %115, %116, %117, " \
  "%118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define BIND_4(C, i) C(d[i]), C(d[i + 1]), C(d[i + 2]), C(d[i + 3])
#define BIND_16(C, i) BIND_4(C, i), BIND_4(C, i + 4), BIND_4(C, i + 8), BIND_4(C, i + 12)
#define BIND_32(C) BIND_16(C, 0), BIND_16(C, 16)
#define BIND_40(C) BIND_32(C), BIND_4(C, 32), BIND_4(C, 36)
#define BIND_48(C) BIND_32(C), BIND_16(C, 32)
#define BIND_64(C) BIND_32(C), BIND_16(C, 32), BIND_16(C, 48)
#define BIND_96(C) BIND_64(C), BIND_16(C, 64), BIND_16(C, 80)
#define BIND_128(C) BIND_96(C), BIND_16(C, 96), BIND_16(C, 112)
#define WGMMA_OF(TYPE, COLUMNS, N, CONSTRAINT, OPERANDS, ...)                         \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32." TYPE "." TYPE \
               " {" REGISTERS_##N "}, " OPERANDS ";"                                  \
               : BIND_##N(CONSTRAINT)                                                 \
               : __VA_ARGS__)
#define WGMMA(...)                                      \
  if constexpr (T::BF16) WGMMA_OF("bf16", __VA_ARGS__); \
  else WGMMA_OF("f16", __VA_ARGS__)

// d = a b^T, or d += a b^T, with both operands in shared memory.
template <class T, bool ACCUMULATE>
DEVICE void wgmma_ss(float (&d)[32], u64 a, u64 b) {
  if constexpr (ACCUMULATE) {
    WGMMA(64, 32, "+f", "%32, %33, 1, 1, 1, 0, 0", "l"(a), "l"(b));
  } else {
    WGMMA(64, 32, "=f", "%32, %33, 0, 1, 1, 0, 0", "l"(a), "l"(b));
  }
}

// The same, with `a` in four registers.
template <class T, bool ACCUMULATE>
DEVICE void wgmma_rs_transposed(float (&d)[32], uint4 a, u64 b) {
#define OPERANDS(SCALE) \
  "{%32, %33, %34, %35}, %36, " SCALE ", 1, 1, 0", "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b)
  if constexpr (ACCUMULATE) {
    WGMMA(64, 32, "+f", OPERANDS("1"));
  } else {
    WGMMA(64, 32, "=f", OPERANDS("0"));
  }
#undef OPERANDS
}

// d += a b, with `a` in four registers and `b` in shared memory.
#define DEFINE_WGMMA_RS(COLUMNS, N, OPERANDS)                                                   \
  template <class T>                                                                            \
  DEVICE void wgmma_rs(float (&d)[N], const u32* a, u64 b) {                                    \
    WGMMA(COLUMNS, N, "+f", OPERANDS ", 1, 1, 1, 1", "r"(a[0]), "r"(a[1]), "r"(a[2]),           \
          "r"(a[3]), "l"(b));                                                                   \
  }
DEFINE_WGMMA_RS(64, 32, "{%32, %33, %34, %35}, %36")
DEFINE_WGMMA_RS(80, 40, "{%40, %41, %42, %43}, %44")
DEFINE_WGMMA_RS(96, 48, "{%48, %49, %50, %51}, %52")
DEFINE_WGMMA_RS(128, 64, "{%64, %65, %66, %67}, %68")
DEFINE_WGMMA_RS(192, 96, "{%96, %97, %98, %99}, %100")
DEFINE_WGMMA_RS(256, 128, "{%128, %129, %130, %131}, %132")

// The 8-bit WGMMAs take 32 columns, and transpose neither operand: d = a b^T, or d += a b^T.
#define WGMMA_8_BIT_OF(CONSTRAINT, SHAPE, N, OPERANDS, ...)                                \
  asm volatile("wgmma.mma_async.sync.aligned." SHAPE " {" REGISTERS_##N "}, " OPERANDS ";" \
               : BIND_##N(CONSTRAINT)                                                      \
               : __VA_ARGS__, "n"((int)ACCUMULATE))
#define WGMMA_8_BIT(TYPE, ...)                                     \
  if constexpr (ACCUMULATE) WGMMA_8_BIT_OF("+" TYPE, __VA_ARGS__); \
  else WGMMA_8_BIT_OF("=" TYPE, __VA_ARGS__)

template <bool ACCUMULATE>
DEVICE void wgmma_fp8_ss(float (&d)[32], u64 a, u64 b) {
  WGMMA_8_BIT("f", "m64n64k32.f32.e4m3.e4m3", 32, "%32, %33, %34, 1, 1", "l"(a), "l"(b));
}

template <bool ACCUMULATE>
DEVICE void wgmma_fp8_rs(float (&d)[64], const u32* a, u64 b) {
  WGMMA_8_BIT("f", "m64n128k32.f32.e4m3.e4m3", 64, "{%64, %65, %66, %67}, %68, %69, 1, 1",
              "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

template <bool ACCUMULATE>
DEVICE void wgmma_fp8_rs(float (&d)[32], uint4 a, u64 b) {
  WGMMA_8_BIT("f", "m64n64k32.f32.e4m3.e4m3", 32, "{%32, %33, %34, %35}, %36, %37, 1, 1", "r"(a.x),
              "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

template <bool ACCUMULATE>
DEVICE void wgmma_int8_rs(int (&d)[32], const u32* a, u64 b) {
  WGMMA_8_BIT("r", "m64n64k32.s32.s8.s8", 32, "{%32, %33, %34, %35}, %36, %37", "r"(a[0]),
              "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

template <int N>
DEVICE void fence_operand(int (&registers)[N]) {
  UNROLL for (int i = 0; i < N; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

// For a tile whose rows have 64 bytes, with the swizzle of that width.
DEVICE u64 narrow_smem_descriptor(u32 tile, int offset) {
  return (u64)(512 / 16 | 2u << 30) << 32 | (u32)smem_descriptor(tile, offset);
}

// Vectors as wide as the processor has. All but a few conversions is the compiler's portable code.
#pragma once

#include <stdint.h>
#include <string.h>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define NOINLINE __attribute__((noinline))
#define UNROLL _Pragma("GCC unroll 16")
#define UNROLL_TWICE _Pragma("GCC unroll 2")

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#define EACH_LANE(f)                                                                             \
  f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7), f(8), f(9), f(10), f(11), f(12), f(13), f(14), \
      f(15)
#elif defined(__AVX2__)
constexpr int LANES = 8, REGISTERS = 16;
#define EACH_LANE(f) f(0), f(1), f(2), f(3), f(4), f(5), f(6), f(7)
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#else
constexpr int LANES = 4, REGISTERS = 16;
#define EACH_LANE(f) f(0), f(1), f(2), f(3)
#endif

#ifdef __clang__
#define SHUFFLE(a, b, index) __builtin_shufflevector(a, b, EACH_LANE(index))
#else
#define SHUFFLE(a, b, index) __builtin_shuffle(a, b, Ints{EACH_LANE(index)})
#endif

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Shorts __attribute__((vector_size(2 * LANES)));
typedef int8_t Bytes __attribute__((vector_size(LANES)));

struct BFloat16 {
  uint16_t bits;
};
struct Half {
  uint16_t bits;
};
struct Float8 {
  uint8_t bits;
};
// Two bfloat16 in a float's place, for processors that multiply and add both in one instruction.
struct Pair {
  uint32_t bits;
};

constexpr float INF = __builtin_inff();

template <class T> constexpr T min(T a, T b) { return a < b ? a : b; }
template <class T> constexpr T max(T a, T b) { return a > b ? a : b; }
constexpr int64_t cdiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return cdiv(a, b) * b; }

template <class V> INLINE V load(const void* from) {
  V v;
  memcpy(&v, from, sizeof v);
  return v;
}

template <class V> INLINE void store(void* to, V v) { memcpy(to, &v, sizeof v); }

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats broadcast(const void* word) { return splat(load<float>(word)); }

INLINE Floats select(Ints condition, Floats yes, Floats no) { return condition ? yes : no; }
INLINE Floats absolute(Floats x) { return (Floats)((Words)x & 0x7fffffff); }
INLINE Floats with_sign_of(Floats x, Words sign) {
  return (Floats)((Words)x | (sign & 0x80000000));
}

// sum + a * b, where the lanes hold a T.
template <class T> INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {
  return sum + a * b;
}

#ifdef __AVX512BF16__
constexpr bool HAS_PAIRS = true;
template <> INLINE Floats multiply_add<Pair>(Floats sum, Floats a, Floats b) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
#else
constexpr bool HAS_PAIRS = false;
#endif

// Conversions to float32

INLINE Words extend(const void* shorts) {
#if defined(__AVX512F__)
  return (Words)_mm512_cvtepu16_epi32(load<__m256i>(shorts));
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32(load<__m128i>(shorts));
#else
  return __builtin_convertvector(load<Shorts>(shorts), Words);
#endif
}

INLINE Ints sign_extend(const void* bytes) {
#if defined(__AVX512F__)
  return (Ints)_mm512_cvtepi8_epi32(load<__m128i>(bytes));
#elif defined(__AVX2__)
  return (Ints)_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i*)bytes));
#else
  return __builtin_convertvector(load<Bytes>(bytes), Ints);
#endif
}

// The finite float of a smaller format that has these bits, and no sign.
template <int MANTISSA, int BIAS> INLINE Floats decode(Ints bits) {
  Floats subnormal = __builtin_convertvector(bits, Floats) / float(1 << (BIAS - 1 + MANTISSA));
  Floats normal = (Floats)((bits << (23 - MANTISSA)) + ((127 - BIAS) << 23));
  return select(bits < (1 << MANTISSA), subnormal, normal);
}

INLINE Floats widen(const float* from) { return load<Floats>(from); }
INLINE Floats widen(const Pair* from) { return load<Floats>(from); }
INLINE Floats widen(const BFloat16* from) { return (Floats)(extend(from) << 16); }
INLINE Floats widen(const int8_t* from) {
  return __builtin_convertvector(sign_extend(from), Floats);
}

INLINE Floats widen(const Float8* from) {
  Ints bits = sign_extend(from), size = bits & 0x7f;
  return with_sign_of(select(size == 0x7f, splat(INF - INF), decode<3, 7>(size)), (Words)bits);
}

INLINE Floats widen(const Half* from) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(load<__m256i>(from));
#elif defined(__AVX2__) && defined(__F16C__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#else
  Words bits = extend(from);
  Ints size = (Ints)bits & 0x7fff;
  Floats special = (Floats)((size << 13) | 0x7f800000);
  return with_sign_of(select(size >= 0x7c00, special, decode<10, 15>(size)), bits << 16);
#endif
}

// Conversions from float32, to the nearest and ties to even

INLINE void narrow(Floats x, float* to) { store(to, x); }

INLINE void narrow(Floats x, BFloat16* to) {
  Words bits = (Words)x, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  store(to, __builtin_convertvector(x != x ? Words{} + 0x7fc0 : rounded, Shorts));
}

INLINE void narrow(Floats x, Half* to) {
  Floats size = absolute(x);
  Words bits = (Words)size, normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  Words subnormal = (Words)(size + 0.5f) - (Words)splat(0.5f);
  Words rounded = size < 0x1p-14f ? subnormal : min(normal, Words{} + 0x7c00);
  rounded = x != x ? Words{} + 0x7e00 : rounded | ((Words)x >> 16 & 0x8000);
  store(to, __builtin_convertvector(rounded, Shorts));
}

// Ties go up, which is enough for weights.
INLINE Floats pair_up(Floats low, Floats high) {
  return (Floats)(((Words)low + 0x8000) >> 16 | (((Words)high + 0x8000) & 0xffff0000));
}

// Across lanes

// Lane i of the result is the sum of the lanes of sums[i], which it overwrites.
template <int STEP = 1> INLINE Floats sum_each(Floats* sums) {
  if constexpr (STEP == LANES) {
    return sums[0];
  } else {
#define OWN(i) (i & STEP ? LANES + i : i)
#define OTHER(i) (OWN(i) ^ STEP)
    UNROLL for (int i = 0; i < LANES / STEP / 2; i++) {
      Floats a = sums[2 * i], b = sums[2 * i + 1];
      sums[i] = SHUFFLE(a, b, OWN) + SHUFFLE(a, b, OTHER);
    }
    return sum_each<2 * STEP>(sums);
  }
}

// Each lane gets the maximum of the lanes that are a multiple of `period` away.
template <int STEP = LANES / 2> INLINE Floats max_across(Floats x, int period) {
  if constexpr (STEP == 0) {
    return x;
  } else {
#define PARTNER(i) (i ^ STEP)
    return STEP < period ? x : max_across<STEP / 2>(max<Floats>(x, SHUFFLE(x, x, PARTNER)), period);
  }
}

// Functions of x <= 0, good to the last bit or two

// exp(x) = power * (1 + rest). It is 0 before it gets near the subnormals, which are slow.
struct Exponential {
  static constexpr float LEAST = -80;
  Floats power, rest;

  INLINE explicit Exponential(Floats x) {
    constexpr float ROUNDER = 0x1.8p23f + 127;
    Ints is_zero = x < LEAST;
    x = max(splat(LEAST), x);  // which keeps a NaN
    Floats biased = x * 1.44269504f + ROUNDER, n = biased - ROUNDER;
#ifdef __FP_FAST_FMAF
    Floats r = x - n * 0.69314718f;
#else
    Floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2 in two parts, as products round
#endif
    Floats square = r * r, high = square * (1.f / 720) + (r * (1.f / 120) + 1.f / 24);
    rest = (high * square + (r * (1.f / 6) + 0.5f)) * square + r;
    power = select(is_zero, Floats{}, (Floats)((Words)biased << 23));
  }
};

INLINE Floats exp(Floats x) {
#ifdef __AVX512F__  // one instruction applies the power and the zeros
  const Floats n = (x * 1.44269504f + 0x1.8p23f) - 0x1.8p23f, r = x - n * 0.69314718f;
  const Floats high = ((r * (1.f / 720) + 1.f / 120) * r + 1.f / 24) * r + 1.f / 6;
  const auto is_kept = _mm512_cmp_ps_mask(x, splat(Exponential::LEAST), _CMP_NLT_UQ);
  return _mm512_maskz_scalef_ps(is_kept, ((high * r + 0.5f) * r + 1.f) * r + 1.f, n);
#else
  Exponential e(x);
  return e.power * e.rest + e.power;
#endif
}

// For any x. It goes through exp(x) - 1, so that a large cap leaves small scores their digits.
INLINE Floats tanh(Floats x) {
  Exponential e(-2.f * absolute(x));
  Floats less_one = e.power * e.rest + (e.power - 1.f);
  return with_sign_of(absolute(less_one / (less_one + 2.f)), (Words)x);
}

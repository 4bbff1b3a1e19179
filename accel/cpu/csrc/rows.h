// Reading and writing one row of any type and stride.
#pragma once

#include "params.h"
#include "vector.h"

// Fills `to` with zeros up to a whole vector.
template <class T> NOINLINE void widen_row(const T* from, int64_t stride, int size, float* to) {
  int i = 0;
  for (; stride == 1 && i + LANES <= size; i += LANES) store(to + i, widen(from + i));
  for (; i < size; i += LANES) {
    T gathered[LANES] = {};
    for (int j = i; j < min(size, i + LANES); j++) gathered[j - i] = from[j * stride];
    store(to + i, widen(gathered));
  }
}

inline void widen_row(Type type, const char* from, int64_t stride, int size, float* to) {
  switch (type) {
    case Type::FLOAT32: return widen_row((const float*)from, stride, size, to);
    case Type::BFLOAT16: return widen_row((const BFloat16*)from, stride, size, to);
    case Type::FLOAT16: return widen_row((const Half*)from, stride, size, to);
    case Type::FLOAT8: return widen_row((const Float8*)from, stride, size, to);
    case Type::INT8: return widen_row((const int8_t*)from, stride, size, to);
  }
}

// A bfloat16 row as it is, with zeros up to a whole vector.
inline void copy_pairs(const char* from, int64_t stride, int size, float* to) {
  int i = 0;
  for (; stride == 1 && i + 2 * LANES <= size; i += 2 * LANES)
    store(to + i / 2, load<Floats>(from + 2 * i));
  if (i < size) memset(to + i / 2, 0, 2 * round_up(size - i, 2 * LANES));
  for (; i < size; i++) memcpy((char*)to + 2 * i, from + 2 * i * stride, 2);
}

// Two bfloat16 rows as one row of pairs, with zeros up to a whole vector.
inline void interleave_rows(const char* low, const char* high, int64_t stride, int size,
                            float* to) {
  int i = 0;
  for (; stride == 1 && i + LANES <= size; i += LANES)
    store(to + i, extend(low + 2 * i) | extend(high + 2 * i) << 16);
  if (i < size) memset(to + i, 0, 4 * round_up(size - i, LANES));
  for (; i < size; i++) {
    uint32_t upper = load<uint16_t>(high + 2 * i * stride);
    store(to + i, load<uint16_t>(low + 2 * i * stride) | upper << 16);
  }
}

inline void write_column(const float* row, int size, int width, float* column) {
  for (int i = 0; i < size; i++) memcpy(column + i * width, row + i, sizeof(float));
}

template <class T> NOINLINE void narrow_row(const float* from, float factor, int size, T* to) {
  for (int i = 0; i < size; i += LANES) {
    T last[LANES];
    bool is_whole = i + LANES <= size;
    narrow(load<Floats>(from + i) * factor, is_whole ? to + i : last);
    if (!is_whole) memcpy(to + i, last, (size - i) * sizeof(T));
  }
}

inline void narrow_row(Type type, const float* from, float factor, int size, char* to) {
  if (type == Type::FLOAT32) return narrow_row(from, factor, size, (float*)to);
  if (type == Type::BFLOAT16) return narrow_row(from, factor, size, (BFloat16*)to);
  narrow_row(from, factor, size, (Half*)to);
}

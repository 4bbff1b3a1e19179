// The two matrix products, for one panel of query rows and one tile of keys.
//
// Scores are stored as [keys][width], where `width` is the panel's padded number of rows. Keys and
// values come as a pointer to each row, so they may lie in the cache or in a converted copy.
#pragma once

#include "vector.h"

typedef const char* const* Rows;

// The rows of the next tile. The products ask for them one by one, so memory works while they do.
struct Prefetch {
  Rows next, end;
  int bytes;

  INLINE void one() {
    if (next == end) return;
    const char* row = *next++;
    for (int at = 0; at < bytes; at += 64) __builtin_prefetch(row + at);
  }
};

// Both take `size` in lanes' worth of T, and may read and score up to OVERRUN keys past `count`.
typedef void (*Score)(const float* q, Rows keys, int count, int size, float* scores, Prefetch&);
constexpr int OVERRUN = 16;

// For fewer rows than lanes, as in decode. Vectors run along the head, and `q` is [WIDTH][size].
template <class T, int WIDTH> void score_along_head(const float* q, Rows keys, int count, int size,
                                                    float* scores, Prefetch& ahead) {
  constexpr int KEYS = LANES / WIDTH;
  Prefetch prefetch = ahead;
  for (int j = 0; j < count; j += KEYS) {
    Floats sums[LANES];
    UNROLL for (int i = 0; i < LANES; i++) sums[i] = Floats{};
    for (int key = 0; key < KEYS; key++) prefetch.one();
    for (int d = 0; d < size; d += LANES) {
      UNROLL for (int key = 0; key < KEYS; key++) {
        Floats k = widen((const T*)keys[j + key] + d);
        UNROLL for (int row = 0; row < WIDTH; row++) {
          Floats& sum = sums[key * WIDTH + row];
          sum = multiply_add<T>(sum, k, load<Floats>(q + row * size + d));
        }
      }
    }
    store(scores + j * WIDTH, sum_each(sums));
  }
  ahead = prefetch;
}

// For whole vectors of rows. `q` is [size][VECTORS * LANES], so keys need no transposing.
template <class T, int VECTORS> void score_along_rows(const float* q, Rows keys, int count,
                                                      int size, float* scores, Prefetch& ahead) {
  constexpr int KEYS = REGISTERS == 16 && VECTORS == 2 ? 6 : 8;
  Prefetch prefetch = ahead;
  for (int j = 0; j < count; j += KEYS) {
    Floats sums[KEYS * VECTORS];
    UNROLL for (int i = 0; i < KEYS * VECTORS; i++) sums[i] = Floats{};
    UNROLL_TWICE for (int64_t d = 0; d < size; d++) {
      if (d % 16 == 0) prefetch.one();
      UNROLL for (int key = 0; key < KEYS; key++) {
        Floats k = broadcast((const T*)keys[j + key] + d);
        UNROLL for (int i = 0; i < VECTORS; i++) {
          Floats& sum = sums[key * VECTORS + i];
          sum = multiply_add<T>(sum, k, load<Floats>(q + (d * VECTORS + i) * LANES));
        }
      }
    }
    float* to = scores + j * VECTORS * LANES;
    UNROLL for (int i = 0; i < KEYS * VECTORS; i++) store(to + i * LANES, sums[i]);
  }
  ahead = prefetch;
}

template <class T, int WIDTH = 1> Score score_along_head_for(int width) {
  if constexpr (2 * WIDTH < LANES)
    if (width > WIDTH) return score_along_head_for<T, 2 * WIDTH>(width);
  return score_along_head<T, WIDTH>;
}

template <class T> Score score_for(int width) {
  if constexpr (sizeof(T) == 4)
    if (width >= LANES) return width == LANES ? score_along_rows<T, 1> : score_along_rows<T, 2>;
  return score_along_head_for<T>(width);
}

// out = out * corrections + weights x values, where `out` is [width][size].
struct Update {
  const float *weights, *corrections;
  Rows values;
  int count, rows, width, size;
  float* out;
};

typedef void (*Accumulate)(const Update&, Prefetch&);

// Each tile is summed from zero, which keeps the error small over a long sequence.
template <class T, int ROWS, int VECTORS>
INLINE void accumulate_columns(const Update& update, int64_t column, Prefetch& prefetch) {
  for (int first = 0; first < update.rows; first += ROWS) {
    Floats sums[ROWS * VECTORS];
    UNROLL for (int i = 0; i < ROWS * VECTORS; i++) sums[i] = Floats{};
    const float* weights = update.weights + first;
    UNROLL_TWICE for (int j = 0; j < update.count; j++, weights += update.width) {
      if (j % 2 == 0) prefetch.one();
      const T* values = (const T*)update.values[j] + column;
      Floats v[VECTORS];
      UNROLL for (int i = 0; i < VECTORS; i++) v[i] = widen(values + i * LANES);
      UNROLL for (int row = 0; row < ROWS; row++) {
        Floats weight = broadcast(weights + row);
        UNROLL for (int i = 0; i < VECTORS; i++) {
          Floats& sum = sums[row * VECTORS + i];
          sum = multiply_add<T>(sum, weight, v[i]);
        }
      }
    }
    float* out = update.out + first * update.size + column;
    UNROLL for (int row = 0; row < ROWS; row++, out += update.size) {
      float correction = update.corrections[first + row];
      UNROLL for (int i = 0; i < VECTORS; i++) {
        Floats before = load<Floats>(out + i * LANES);
        store(out + i * LANES, before * correction + sums[row * VECTORS + i]);
      }
    }
  }
}

template <class T, int ROWS> void accumulate(const Update& given, Prefetch& ahead) {
  constexpr int VECTORS = min(4, REGISTERS / 2 / ROWS);
  const Update update = given;  // copies, which stay in registers
  Prefetch prefetch = ahead;
  int column = 0;
  for (; column + VECTORS * LANES <= update.size; column += VECTORS * LANES)
    accumulate_columns<T, ROWS, VECTORS>(update, column, prefetch);
  for (; column < update.size; column += LANES)
    accumulate_columns<T, ROWS, 1>(update, column, prefetch);
  ahead = prefetch;
}

// Half of the registers hold sums.
constexpr int MAX_SUM_ROWS = REGISTERS / 4;

template <class T, int ROWS = 1> Accumulate accumulate_for(int width) {
  if constexpr (ROWS < MAX_SUM_ROWS)
    if (width > ROWS) return accumulate_for<T, 2 * ROWS>(width);
  return accumulate<T, ROWS>;
}

// From a row's running softmax to its output and log-sum-exp.
#pragma once

#include "rows.h"

// Attention over some of a row's keys. `out` is not yet divided by `sum`.
struct Partial {
  float maximum, sum;
  float* out;
};

// Adds the second to the first.
inline void merge(Partial& into, const Partial& other, int size) {
  const float top = max(into.maximum, other.maximum), shift = top == -INF ? 0 : top;
  const float own = __builtin_expf(into.maximum - shift),
              its = __builtin_expf(other.maximum - shift);
  for (int i = 0; i < size; i += LANES)
    store(into.out + i, load<Floats>(into.out + i) * own + load<Floats>(other.out + i) * its);
  into.maximum = top;
  into.sum = into.sum * own + other.sum * its;
}

NOINLINE inline void write_row(const Layer& layer, const Call& call, int64_t token, int64_t head,
                               Partial row) {
  float factor = call.value_scales ? call.value_scales[head / layer.group_size()] : 1;
  if (call.sinks && call.sinks[head] != -INF) {
    const float top = max(row.maximum, call.sinks[head]),
                shrink = __builtin_expf(row.maximum - top);
    row.sum = row.sum * shrink + __builtin_expf(call.sinks[head] - top);
    row.maximum = top;
    factor *= shrink;
  }
  const int64_t at = token * layer.heads + head;
  char* to = call.out + at * layer.value_size * size_of(layer.type);
  narrow_row(layer.type, row.out, row.sum == 0 ? 0 : factor / row.sum, layer.value_size, to);
  if (call.lse) call.lse[at] = row.maximum + __builtin_logf(row.sum);
}

// The rows that no sequence owns.
inline void write_padding(const Layer& layer, const Step& step, const Call& call) {
  const int64_t first = step.query_starts[step.sequences] * layer.heads,
                end = step.num_tokens * layer.heads;
  const int64_t row_bytes = layer.value_size * size_of(layer.type);
  memset(call.out + first * row_bytes, 0, (end - first) * row_bytes);
  for (int64_t at = first; call.lse && at < end; at++)
    call.lse[at] = call.sinks ? call.sinks[at % layer.heads] : -INF;
}

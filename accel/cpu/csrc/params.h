// What Python passes. accel/cpu/params.py has the same structures.
#pragma once

#include <stdint.h>

enum class Type : int64_t { FLOAT32, BFLOAT16, FLOAT16, FLOAT8, INT8 };

constexpr int64_t size_of(Type type) {
  return type == Type::FLOAT32 ? 4 : type < Type::FLOAT8 ? 2 : 1;
}

// [blocks, rows, heads, size], with strides in elements. Only a cache has more than one block.
struct Tensor {
  char* data;
  int64_t block_stride, row_stride, head_stride, stride;
};

// Fixed by the spec.
struct Layer {
  Type type, kv_type;
  int64_t heads, kv_heads, head_size, value_size;
  int64_t block_size;     // 0 if packed
  double scale, softcap;  // a cap of 0 is none

  int64_t group_size() const { return heads / kv_heads; }
};

// Fixed by the plan.
struct Step {
  int64_t sequences, num_tokens;
  const int64_t *query_starts, *kv_lens;
  const int64_t* key_starts;  // each sequence's first entry of `blocks`, or else its first row
  const int64_t *first_keys, *key_ends;  // of each query; neither falls within a sequence
  const int32_t* blocks;
};

// GOMP_parallel, of the OpenMP runtime that torch uses.
typedef void (*RunOnTeam)(void (*work)(void*), void* argument, unsigned threads, unsigned flags);

// One layer's tensors. Those from `lse` on may be null.
struct Call {
  Tensor q, k, v;
  char* out;
  int64_t threads;
  RunOnTeam run_on_team;  // may be null
  float* lse;
  const float *sinks, *slopes;
  const float *key_scales, *value_scales;  // one for each KV head
  const bool* tree;
  int64_t tree_row_stride, tree_stride;
};

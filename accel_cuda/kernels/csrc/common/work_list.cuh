// The records of the work list, which a scheduler writes. docs/kernels.md has a picture.
#pragma once

#include "common/params.cuh"

struct WorkListHeader {
  int num_work_tiles, num_combines, swizzle_heads;
  int range_tiles;  // the KV tiles of each stream-K range; 0 if the decode kernel only combines
  int first_token, end_token;  // the rows of q outside these are padding
  int max_queries;             // of a sequence
  int staggered_jobs;          // see sm90/stagger.cuh
  int tile_ctas;               // of the tile kernel, if the decode kernel runs beside it; else 0
  int unused[7];
};

// A tile of query tokens and a range of keys. It is run once for each KV head.
struct alignas(16) WorkTile {
  int first_token;  // a row of q; if negative, the tile's `Combine` records name its tokens
  int tokens;
  int position;  // of the first token, among its sequence's keys
  int key_begin, key_end;
  int kv_offset;  // where the sequence starts: in the block table, the rows of k or the batch
  int combine;    // the first token's record
  int split;      // which of each token's partials to write; -1 to write the output
};

// The partials that make up one token's output.
struct alignas(16) Combine {
  int token, first_partial, num_partials, unused;
};

// For stream-K. A last record holds the totals of the first two fields.
struct alignas(16) Sequence {
  int first_kv_tile, first_token, kv_len, kv_offset;
};

// One for each row of q, if the spec has spans or a tree.
struct alignas(16) QueryRow {
  int span_start, span_end;  // 2^30 and 0 for a query that is in none
  int query_index;           // among its own sequence's queries
  int unused;
};

DEVICE const WorkListHeader& header_of(const Problem& p) {
  return *(const WorkListHeader*)p.work_list;
}

DEVICE const WorkTile* work_tiles_of(const Problem& p) {
  return (const WorkTile*)(&header_of(p) + 1);
}

DEVICE const Combine* combines_of(const Problem& p) {
  return (const Combine*)(p.work_list + p.combines_at);
}

DEVICE const Sequence* sequences_of(const Problem& p) {
  return (const Sequence*)(p.work_list + p.sequences_at);
}

DEVICE const QueryRow* query_rows_of(const Problem& p) {
  return (const QueryRow*)(p.work_list + p.query_rows_at);
}

// A graph replays a launch even if the list has nothing for it. Its CTAs then exit at once, but one
// waits, to keep the kernels in order. None need wait if an edge of the graph bypasses this launch.
DEVICE void leave_idle_launch(bool is_bypassed) {
  if (!is_bypassed && !blockIdx.x && !blockIdx.y) pdl_wait();
}

// A CTA reads a record, then block ids, then keys, and each read waits for the one before. With
// the whole list in L2, only the keys wait for DRAM. One warp of each CTA calls this.
DEVICE void prefetch_work_list(const Problem& p) {
  u32 at = ((lane_id() * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) * 32;
  if (at < p.work_list_ints) prefetch_l2(p.work_list + at);
}

// The same for a block table outside the list: the first lines of each row, which a step is the
// most likely to read. Another warp of each CTA calls this.
DEVICE void prefetch_block_table(const Problem& p) {
  u32 line = (lane_id() * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
  if (line >= p.max_sequences * p.prefetched_lines) return;
  u32 row = line / p.prefetched_lines, column = line % p.prefetched_lines * 32;
  prefetch_l2(p.block_table + row * p.block_table_stride + column);
}

// The latent kernel's sizes, and what its warps share. docs/latent-kernel.md has pictures.
#pragma once

#include "common/mask.cuh"
#include "common/traits.cuh"
#include "sm90/latent/ptx.cuh"
#include "sm90/params.cuh"
#include "generated/latent_params.cuh"

constexpr int TILE = 64;  // the query rows of a job, and the keys of a KV tile
constexpr int STAGES = 3;
constexpr int VALUE_SIZE = 512, VALUE_PANELS = VALUE_SIZE / 64;
constexpr int ROUND_JOBS = 8;  // that shared memory has room for
constexpr int HANDOVERS = 2;

// A stage is eight bands of eight rows. A band is nine swizzled panels, so one TMA box fills it.
// The ninth holds the rotary columns, and the probabilities once those have been multiplied.
constexpr int PANEL_BYTES = 8 * 128, BAND_BYTES = 9 * PANEL_BYTES, STAGE_BYTES = 8 * BAND_BYTES;
constexpr int LAST_PANEL = VALUE_PANELS * PANEL_BYTES;

DEVICE u32 ceil_div(u32 x, u32 y) { return (x + y - 1) / y; }

DEVICE u32 in_stage(u32 stage, u32 row, u32 chunk) {
  return swizzled(stage + row / 8 * BAND_BYTES, PANEL_BYTES, row % 8, chunk);
}

// A CTA's slice of the rows of some tokens, and a range of keys.
struct alignas(16) Job {
  KeyRange keys;  // with key indices, these are columns of the token's indices
  int kv_tiles;   // at least one
  int kv_offset;
  QueryTile queries;  // if `first_token` is negative, the `Combine` records name the tokens
  int visible_end;    // of the keys that the last query sees
  int combine;        // the first token's record; or -1, and the next two give the partials
  int first_partial;
  short splits, first_row;  // the latter is the CTA's, among the tokens times the heads of a group
  int split;  // which of each token's partials to write; -1 to write the output
};

struct LatentStorage {
  char stages[STAGES][STAGE_BYTES];  // each holds a job's queries or a KV tile
  // The columns of the queries that the registers have no room for.
  char rotary_queries[TILE * 128], last_queries[TILE * 32];
  float2 factors[HANDOVERS][TILE / 2];  // for a thread's two rows of the output
  Job jobs[ROUND_JOBS];
  u64 seen_keys[STAGES];  // a bit for each of a KV tile's key indices
  Barrier full[STAGES];
  // The score warps hand over each stage, and then each job's end.
  Pipeline<HANDOVERS> handover;
  int num_jobs, is_last_round;

  DEVICE u32 stage_address(int stage) const { return smem_address(stages) + stage * STAGE_BYTES; }
};

template <class T>
DEVICE u32 kv_head_of_cta() {
  return blockIdx.x % T::KV_HEADS;
}

enum NamedBarrier { WHOLE_CTA, SCORE_WARPS, VALUE_WARPS };

template <NamedBarrier WHO>
DEVICE void sync_among() {
  constexpr int THREADS = WHO == SCORE_WARPS ? 128 : WHO == VALUE_WARPS ? 256 : 384;
  asm volatile("bar.sync %0, %1;" ::"n"((int)WHO), "n"(THREADS) : "memory");
}

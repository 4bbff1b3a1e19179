// The warp that claims the CTA's next job and passes it to the other warps.
#pragma once

#include "common/score_mod.cuh"
#include "common/work_list.cuh"
#include "sm90/kv_tiles.cuh"
#include "sm90/stagger.cuh"

template <class T>
DEVICE void trim_to_visible_keys(const Problem& p, Job& job) {
  job.keys = visible_to_any<T>(p, job.keys, job, 0, job.tokens - 1);
  job.keys.end = max(job.keys.end, job.keys.begin);
}

// A dense call has no work list. Later queries come first, as they see more keys if causal.
template <class T>
DEVICE Job dense_job(const TileParams& p, int work_tile, int num_work_tiles, int batch_head) {
  Job job{};
  int first = (num_work_tiles - 1 - work_tile) / p.num_splits * p.tile_tokens;
  job.kv_offset = batch_head / p.kv_heads, job.kv_head = batch_head % p.kv_heads;
  job.first_token = job.kv_offset * p.queries + first;
  job.tokens = min(p.queries - first, p.tile_tokens);
  job.position = first + p.keys - p.queries;
  job.keys.end = p.keys, job.split = -1, job.masked_from = NO_KEY;
  trim_to_visible_keys<T>(p, job);
  KeyRange& keys = job.keys;
  if (p.num_splits > 1) {
    int kv_tiles = (keys.end - keys.begin + T::TILE_KEYS - 1) / T::TILE_KEYS;
    job.split = work_tile % p.num_splits;
    keys.end = min(keys.end, keys.begin + kv_tiles * (job.split + 1) / p.num_splits * T::TILE_KEYS);
    keys.begin += kv_tiles * job.split / p.num_splits * T::TILE_KEYS;
  }
  if (T::MASKED && keys.begin < keys.end) {
    const u8* key_mask = p.optional.mask + job.kv_offset * p.optional.mask_stride;
    if (trim_to_key_mask(keys, key_mask)) job.masked_from = 0;
  }
  return job;
}

// A list from the device may name rows that q does not have. They may leave the job no tokens.
template <class T>
DEVICE Job listed_job(const Params& p, int work_tile, int kv_head) {
  const WorkTile tile = work_tiles_of(p)[work_tile];
  Job job{{tile.first_token, tile.tokens, tile.position}, {tile.key_begin, tile.key_end}};
  job.kv_offset = tile.kv_offset, job.kv_head = kv_head;
  if (T::QUANTIZED) {
    job.key_scale = key_scale_of(p, kv_head), job.value_scale = value_scale_of(p, kv_head);
  }
  if (job.first_token >= 0) job.tokens = min(job.tokens, p.num_tokens - job.first_token);
  job.combine = tile.combine, job.split = tile.split, job.masked_from = NO_KEY;
  if (T::MASKED && p.optional.mask && job.first_token >= 0) {
    job.masked_from = job.position - query_rows_of(p)[job.first_token].query_index;
  }
  trim_to_visible_keys<T>(p, job);
  return job;
}

template <class T>
DEVICE int stored_boxes(const Job& job) {
  const bool has_output = job.split < 0 && job.suspends < 0;
  const bool is_whole = (u32)job.tokens % T::BOX_TOKENS == 0;
  return T::PRODUCER_STORES && has_output && is_whole ? (u32)job.tokens / T::BOX_TOKENS : 0;
}

// All work tiles run for `swizzle_heads` KV heads before the next heads, whose keys then share L2.
template <class T>
DEVICE void schedule_jobs(const TileParams& p, SharedStorage<T>& shared, u32 ctas) {
  u32 work_tiles = p.num_work_tiles, swizzle = p.swizzle_heads, staggered = p.staggered_jobs;
  if (!swizzle) {
    const WorkListHeader& header = header_of(p);
    work_tiles = header.num_work_tiles, swizzle = header.swizzle_heads;
    staggered = header.staggered_jobs;
  }
  const u32 jobs = work_tiles * p.kv_heads * p.batch, total = jobs + staggered;
  // A CTA's first job follows from its number. But one that has not started must hold no job that
  // another may wait for.
  const u32 unclaimed = staggered ? 0 : ctas;
  auto claim = [&] {
    if (total <= unclaimed) return total;
    const u32 last = total - unclaimed + ctas - 1;  // each CTA ends with a claim that finds no job
    const u32 claimed = lane_id() == 0 ? atomicInc(counters<T>[p.counter_set], last) : 0;
    return warp_uniform(claimed) + unclaimed;
  };
  PipelineState<T::JOB_STAGES> state;
  int phase = 0;
  for (u32 index = staggered ? claim() : blockIdx.x;; index = claim()) {
    Job job{};  // one with no tokens ends the CTA
    if (index < total) {
      const u32 number = index < jobs ? index : index - jobs;
      u32 per_swizzle = work_tiles * swizzle, within = number % per_swizzle;
      int tile = within / swizzle, head = number / per_swizzle * swizzle + within % swizzle;
      job = T::DENSE ? dense_job<T>(p, tile, work_tiles, head) : listed_job<T>(p, tile, head);
      job.suspends = job.resumes = -1;
      if (number < staggered) cut_job<T>(job, number, staggered, index >= jobs);
      if (job.tokens <= 0) continue;
      if (job.resumes >= 0) wait_until_saved<T>(p, job);
      cover_keys<T>(job);
      // The last wave ends sooner if its consumers store the output themselves.
      if (index + ctas < total) job.stored_boxes = stored_boxes<T>(job);
    }
    state.wait_empty(shared.job_pipeline);
    if constexpr (T::SPARSE_BLOCK > 0) {
      cover_shown_blocks<T>(p, job, shared.kv_tile_bits[state.stage]);
    }
    if (lane_id() == 0) {
      shared.jobs[state.stage] = job;
      shared.job_pipeline.full[state.stage].arrive();
    }
    state.advance();
    if (index >= total) return;
    // Claiming late leaves the last jobs to the CTAs that are free first.
    shared.wants_job.wait(phase);
    phase ^= 1;
  }
}

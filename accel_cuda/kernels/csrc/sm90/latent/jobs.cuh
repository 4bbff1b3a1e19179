// Which jobs a CTA runs, and where their rows come from and go.
#pragma once

#include "sm90/latent/division.cuh"

// The last sequence whose `FIELD` is at most `value`.
template <int Sequence::*FIELD>
DEVICE int find_sequence(const Problem& p, int value) {
  int low = 0;
  NO_UNROLL for (int high = p.max_sequences; high - low > 1;) {
    const int middle = (low + high) / 2;
    (sequences_of(p)[middle].*FIELD <= value ? low : high) = middle;
  }
  return low;
}

// Finds the jobs of the CTA's group.
template <class T>
struct JobFinder : Division<T> {
  using Division<T>::tokens, Division<T>::groups;
  const LatentParams& p;
  const u32 group;

  DEVICE JobFinder(const LatentParams& p) : Division<T>(p), p(p), group(Division<T>::group()) {}

  // These three give the n-th job, which may have no tokens, and say whether any follows.

  // Work tiles are listed longest first, so the groups take them back and forth.
  DEVICE bool work_tile(int n, Job& job) const {
    const int index = n * groups + (n % 2 ? groups - 1 - group : group);
    if (index >= header_of(p).num_work_tiles) return false;
    const WorkTile tile = work_tiles_of(p)[index];
    job.queries = {tile.first_token, tile.tokens, tile.position};
    job.keys = {tile.key_begin, tile.key_end}, job.kv_offset = tile.kv_offset;
    job.combine = tile.combine, job.split = tile.split;
    return true;
  }

  DEVICE bool stream_k(int n, Job& job) const {
    const int total = sequences_of(p)[p.max_sequences].first_kv_tile;
    const u32 range_tiles = max(header_of(p).range_tiles, (total + groups - 1) / groups);
    const int begin = group * range_tiles, end = min((int)(begin + range_tiles), total);
    const int index = find_sequence<&Sequence::first_kv_tile>(p, begin) + n;
    if (index >= p.max_sequences) return false;
    const Sequence sequence = sequences_of(p)[index], next = sequences_of(p)[index + 1];
    const int first = sequence.first_kv_tile;
    const int from = max(begin, first), to = min(end, next.first_kv_tile);
    if (from < to) {
      const int queries = min(next.first_token - sequence.first_token, tokens);
      job.queries = {sequence.first_token, queries, sequence.kv_len - queries};
      job.keys = {(from - first) * TILE, min((to - first) * TILE, sequence.kv_len)};
      job.kv_offset = sequence.kv_offset;
      const int first_group = first / range_tiles;
      job.splits = (next.first_kv_tile - 1) / range_tiles - first_group + 1;
      job.split = job.splits > 1 ? (int)group - first_group : -1;
      job.first_partial = 2 * first_group * tokens;
    }
    return next.first_kv_tile < end;
  }

  // With key indices, each token is a job. Those that are left for a last turn share all groups.
  DEVICE bool token(int n, Job& job) const {
    const int first = header_of(p).first_token + n * groups;
    const int left = min(header_of(p).end_token, p.num_tokens) - first;
    if (left <= 0) return false;
    const int splits = max(min(groups / left, p.max_splits), 1), split = group % splits;
    if (group / splits >= left) return false;
    const int token = first + group / splits;
    const int index = find_sequence<&Sequence::first_token>(p, token);
    const Sequence sequence = sequences_of(p)[index];
    job.queries = {token, 1, sequence.kv_len - (sequences_of(p)[index + 1].first_token - token)};
    job.visible_end = max(visible_keys<T>(p, {0, sequence.kv_len}, job.queries, 0).end, 0);
    const int columns = p.key_indices ? p.top_k : job.visible_end;
    const int share = (columns + splits * TILE - 1) / (splits * TILE) * TILE;
    job.keys = {split * share, min(split * share + share, columns)};
    job.kv_offset = sequence.kv_offset;
    job.splits = splits, job.split = splits > 1 ? split : -1;
    job.first_partial = group - split;
    return left > groups;
  }

  // Tells the combine kernel of the splits that no work list has.
  DEVICE void record_split(const Job& job, bool is_first_round) const {
    const int count = this->records_per_group();
    Combine* records = (Combine*)p.split_records + group * count;
    if (is_first_round) {
      NO_UNROLL for (int i = lane_id(); i < count; i += 32) records[i].token = -1;
      __syncwarp();
    }
    if (job.split < 0) return;
    if (!T::TOP_K && job.split == 0) records += tokens;
    NO_UNROLL for (int i = 0; i < job.queries.tokens; ++i) {
      const int first_partial = job.first_partial + i * job.splits;
      records[i] = {job.queries.first_token + i, first_partial, job.splits, job.split};
    }
  }

  // One warp lists the CTA's jobs of this round in shared memory.
  DEVICE void list(LatentStorage& shared, int round) const {
    const int n = round * ROUND_JOBS + lane_id();
    Job job{};
    job.combine = job.split = -1, job.first_row = this->slice() * TILE;
    bool has_next = false;
    if (lane_id() < ROUND_JOBS && group < groups) {
      has_next = T::TOP_K ? token(n, job) : this->is_listed ? work_tile(n, job) : stream_k(n, job);
    }
    // A list from the device may name rows that q does not have.
    QueryTile& queries = job.queries;
    if (queries.first_token >= 0) {
      queries.tokens = min(queries.tokens, p.num_tokens - queries.first_token);
    }
    const bool leads_group = job.first_row == 0 && kv_head_of_cta<T>() == 0 && group < groups;
    if (!this->is_listed && groups > 1 && leads_group) record_split(job, round == 0);
    if (!T::TOP_K) job.keys = visible_keys<T>(p, job.keys, queries, queries.tokens - 1);
    job.kv_tiles = max((job.keys.end - job.keys.begin + TILE - 1) / TILE, 1);
    // The CTAs of a pair load for each other, so they have the same jobs.
    const bool has_rows = queries.tokens * T::GROUP > (job.first_row & ~(T::PAIRED * TILE));
    const u32 found = __ballot_sync(FULL_WARP, has_rows);
    if (has_rows) shared.jobs[__popc(found & (1u << lane_id()) - 1)] = job;
    if (lane_id() == ROUND_JOBS - 1) {
      shared.num_jobs = __popc(found), shared.is_last_round = !has_next;
    }
  }
};

// One of the CTA's 64 rows.
template <class T>
struct JobRow {
  int query, head;
  bool exists;

  DEVICE JobRow(const Job& job, u32 row) {
    row += job.first_row;
    query = row / T::GROUP, head = kv_head_of_cta<T>() * T::GROUP + row % T::GROUP;
    exists = query < job.queries.tokens;
  }

  // Its row of q.
  DEVICE int token(const LatentParams& p, const Job& job) const {
    if (T::TOP_K || job.queries.first_token >= 0) return job.queries.first_token + query;
    return min(combines_of(p)[job.combine + query * exists].token, p.num_tokens - 1);
  }

  // Its row of the output, or of the partials if the job is a split.
  DEVICE i64 destination(const LatentParams& p, const Job& job) const {
    int at = job.queries.first_token + query;
    if (job.split >= 0) {
      const bool is_listed = !T::TOP_K && job.combine >= 0;
      at = job.split + (is_listed ? combines_of(p)[job.combine + query].first_partial
                                  : job.first_partial + query * job.splits);
    }
    return (i64)at * (T::KV_HEADS * T::GROUP) + head;
  }
};

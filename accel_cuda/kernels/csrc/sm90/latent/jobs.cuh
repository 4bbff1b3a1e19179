// Which jobs a CTA runs, and where their rows come from and go.
#pragma once

#include "sm90/latent/division.cuh"

// Costs and sizes in KV tiles.
constexpr u32 MIN_SPLIT_TILES = 2;
constexpr u32 STREAM_K_TILES = 4;    // what it adds to equal splits
constexpr u32 UNLISTED_PLACES = 64;  // that a token's keys count as, if a call gives no indices

// The last sequence whose `place`, which never falls, is at most `value`.
template <class Place>
DEVICE int find_sequence(const Problem& p, int value, Place place) {
  int low = 0;
  NO_UNROLL for (int high = p.max_sequences; high - low > 1;) {
    const int middle = (low + high) / 2;
    (place(sequences_of(p)[middle]) <= value ? low : high) = middle;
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

  // Places lie end to end, and each group takes `range` of them. This gives the group's part of those
  // from `first` to `past`, counted from `first`, and makes the job a split unless it has them all.
  DEVICE KeyRange take_part(int first, int past, u32 range, Job& job) const {
    const int from = max((int)(group * range), first), to = min((int)(group * range + range), past);
    if (from >= to) return {};
    const int first_group = first / range;
    job.splits = (past - 1) / range - first_group + 1;
    job.split = job.splits > 1 ? (int)group - first_group : -1;
    job.first_partial = 2 * first_group * tokens;
    return {from - first, to - first};
  }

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

  // Loading a job's queries and storing its rows take as long as a few KV tiles. So as many empty
  // places precede each sequence's tiles, and the ranges grow to match.
  DEVICE bool stream_k(int n, Job& job) const {
    const WorkListHeader& header = header_of(p);
    const int job_tiles = (T::JOB_TILES * min(tokens * T::GROUP, TILE) + TILE / 2) / TILE;
    auto place = [&](Sequence each) {
      return each.first_kv_tile + (int)((u32)(each.first_token - header.first_token) / tokens) * job_tiles;
    };
    const Sequence totals = sequences_of(p)[p.max_sequences];
    const int places = place(totals);
    const float growth = __fdividef(places, max(totals.first_kv_tile, 1));
    const u32 range = max((u32)(header.range_tiles * growth + 0.01f), ceil_div(places, groups));
    const int index = find_sequence(p, group * range, place) + n;
    if (index >= p.max_sequences) return false;
    const Sequence sequence = sequences_of(p)[index], next = sequences_of(p)[index + 1];
    const int past = place(next), kv_tiles = next.first_kv_tile - sequence.first_kv_tile;
    const KeyRange part = take_part(past - kv_tiles, past, range, job);
    const int queries = part.end ? min(next.first_token - sequence.first_token, tokens) : 0;
    job.queries = {sequence.first_token, queries, sequence.kv_len - queries};
    job.keys = {part.begin * TILE, min(part.end * TILE, sequence.kv_len)};
    job.kv_offset = sequence.kv_offset;
    return past < min((int)(group * range + range), places);
  }

  // With key indices, each token is a job. Those that are left for a last turn share all groups: in
  // equal splits, unless stream-K is shorter by more than its further partials cost.
  DEVICE bool token(int n, Job& job) const {
    const WorkListHeader& header = header_of(p);
    const u32 count = max(min(header.end_token, p.num_tokens) - header.first_token, 0);
    const u32 turns = count / groups, left = count % groups;
    u32 places = p.key_indices ? max(ceil_div(p.top_k, TILE), 1) : UNLISTED_PLACES, index = group;
    KeyRange part = {0, (int)places};
    if (n >= turns) {
      if (!left) return false;
      u32 range = ceil_div(places, max(min(groups / left, places / MIN_SPLIT_TILES), 1));
      const u32 even = ceil_div(left * places, groups);
      if (even + STREAM_K_TILES < range) range = even;
      else places = ceil_div(places, range) * range;
      index = group * range / places + n - turns;
      if (index >= left) return false;
      part = take_part(index * places, index * places + places, range, job);
      if (!part.end) return false;
    }
    const int token = header.first_token + min(n, turns) * groups + index;
    const Sequence* sequence = sequences_of(p);
    sequence += find_sequence(p, token, [](Sequence each) { return each.first_token; });
    job.queries = {token, 1, sequence->kv_len - (sequence[1].first_token - token)};
    job.kv_offset = sequence->kv_offset;
    job.visible_end = max(visible_keys<T>(p, {0, sequence->kv_len}, job.queries, 0).end, 0);
    const int columns = p.key_indices ? p.top_k : job.visible_end;
    const int per_place = ceil_div(columns, places * TILE) * TILE;
    job.keys = {part.begin * per_place, min(part.end * per_place, columns)};
    return true;
  }

  // Tells the combine kernel of the splits that no work list has. Only the first and the last job of
  // a range can be splits, and a group has a record for each token of those two.
  DEVICE void record_split(const Job& job, bool is_first_round) const {
    const int count = 2 * tokens;
    Combine* records = (Combine*)p.split_records + group * count;
    if (is_first_round) {
      NO_UNROLL for (int i = lane_id(); i < count; i += 32) records[i].token = -1;
      __syncwarp();
    }
    if (job.split < 0) return;
    if (job.split == 0) records += tokens;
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
    const bool has_rows = queries.tokens * T::GROUP > job.first_row;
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

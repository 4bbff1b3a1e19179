// Which keys a query sees: causality, the window, chunks, spans, and the mask that a call gives.
#pragma once

#include "common/layout.cuh"
#include "common/work_list.cuh"

constexpr int NO_KEY = 0x7fffffff;

struct KeyRange {
  int begin, end;
};

// Consecutive queries of one sequence. `first_token` is a row of q, and `position` is that query's.
struct QueryTile {
  int first_token, tokens, position;

  DEVICE int token(int query) const { return first_token + max(min(query, tokens - 1), 0); }
};

// The part of `keys` that one query of the tile sees. All else here follows from this rule, and
// assumes that neither end falls as the position rises.
template <class T>
DEVICE KeyRange visible_keys(const Problem& p, KeyRange keys, const QueryTile& tile, int query) {
  const int position = tile.position + query, in_window = position - p.window_left;
  int begin = in_window, end = position + p.window_right + 1;
  if (T::CHUNKED) begin = max(begin, position - (int)((u32)max(position, 0) % p.chunk));
  if (T::SPANS) {
    const QueryRow row = query_rows_of(p)[tile.token(query)];
    begin = min(begin, row.span_start), end = max(end, row.span_end);
    if (T::WINDOW_IN_SPANS) begin = max(begin, in_window);
  }
  return {max(keys.begin, begin), min(keys.end, end)};
}

// These take a first and a last query of the tile.
template <class T>
DEVICE KeyRange visible_to_any(const Problem& p, KeyRange keys, const QueryTile& tile, int first,
                               int last) {
  return {visible_keys<T>(p, keys, tile, first).begin, visible_keys<T>(p, keys, tile, last).end};
}

template <class T>
DEVICE KeyRange visible_to_all(const Problem& p, KeyRange keys, const QueryTile& tile, int first,
                               int last) {
  return visible_to_any<T>(p, keys, tile, last, first);
}

// Whether `count` keys from `key` all lie in the range.
template <class T>
DEVICE bool covers(KeyRange range, int key, int count) {
  return key + count <= range.end && (!T::WINDOWED || key >= range.begin);
}

// The part of a call's mask that bears on a tile of queries. If dense, it has a byte for each key.
// Else it is a tree's, with a row for each query and column 0 at `first_key`.
struct GivenMask {
  int first_key;  // it hides no key before this one; NO_KEY if it hides none
  int batch;      // if dense
};

// The mask of a thread's two rows. A whole warp applies it.
template <class T>
struct Mask {
  const Params& p;
  const QueryTile& tile;
  const QueryRows<T> rows;
  const GivenMask given;
  KeyRange visible[2];
  int key_end;

  DEVICE Mask(const Params& p, KeyRange keys, const QueryTile& tile, QueryRows<T> rows,
              GivenMask given)
      : p(p), tile(tile), rows(rows), given(given), key_end(keys.end) {
    UNROLL for (int r = 0; r < 2; ++r) visible[r] = visible_keys<T>(p, keys, tile, rows.query(r));
  }

  // Sets the hidden scores to -inf, in a fragment of KEYS columns that starts at `key`.
  template <int KEYS>
  DEVICE void apply(float* scores, int key) const {
    static_assert(KEYS <= 32, "a row's keys are the bits of one word");
    u32 allowed[2] = {FULL_WARP, FULL_WARP};
    if (T::MASKED && key + KEYS > given.first_key) {
      if (T::DENSE) allowed[0] = allowed[1] = key_mask_bits(key + lane_id());
      else tree_bits(allowed, key + lane_id() - given.first_key);
    }
    auto before = [&](int limit) { return __funnelshift_lc(FULL_WARP, 0, max(limit - key, 0)); };
    UNROLL for (int r = 0; r < 2; ++r) {
      u32 bits = allowed[r] & before(visible[r].end);
      if (T::WINDOWED) bits &= ~before(visible[r].begin);
      bits >>= first_column();
      UNROLL for (int i = 0; i < KEYS / 2; ++i) {
        if (row_of(i) == r && !(bits >> column_of(i) & 1)) scores[i] = -INF;
      }
    }
  }

  DEVICE u32 key_mask_bits(int key) const {
    const u8* row = p.optional.mask + given.batch * p.optional.mask_stride;
    return __ballot_sync(FULL_WARP, key < key_end && row[key]);
  }

  // Each lane reads one column, for each of the warp's queries in turn.
  DEVICE void tree_bits(u32 (&bits)[2], u32 column) const {
    const u32 warp_row = warp_uniform(rows.row / 16 * 16);  // or the mainloop counts as divergent
    const int last = min((int)((warp_row + 15) / T::GROUP), tile.tokens - 1);
    NO_UNROLL for (int query = warp_row / T::GROUP; query <= last; ++query) {
      const int token = min(tile.first_token + query, p.num_tokens - 1);
      const u8* row = p.optional.mask + token * p.optional.mask_stride;
      const u32 shown = __ballot_sync(FULL_WARP, column >= p.optional.mask_width || row[column]);
      UNROLL for (int r = 0; r < 2; ++r) bits[r] = rows.query(r) == query ? shown : bits[r];
    }
  }
};

// Narrows the range to the key mask's first and last true, and says whether any key between them
// is false. A whole warp calls this.
DEVICE bool trim_to_key_mask(KeyRange& keys, const u8* mask) {
  int first = keys.end, last = keys.begin - 1, count = 0;
  int aligned = keys.begin - (int)((u64)(mask + keys.begin) % 16);
  NO_UNROLL for (int at = aligned + 16 * lane_id(); at < keys.end; at += 16 * 32) {
    u32 bits = 0;
    if (at >= keys.begin && at + 16 <= keys.end) {
      uint4 loaded = *(const uint4*)(mask + at);
      u32 words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
      UNROLL for (int i = 0; i < 4; ++i) {
        u32 nonzero = (((words[i] & 0x7f7f7f7f) + 0x7f7f7f7f) | words[i]) >> 7 & 0x01010101;
        bits |= (nonzero * 0x01020408 >> 24 & 15) << 4 * i;
      }
    } else {  // a wide load would pass the mask's ends
      NO_UNROLL for (int key = max(at, keys.begin); key < min(at + 16, keys.end); ++key) {
        bits |= (mask[key] != 0) << key - at;
      }
    }
    if (bits) first = min(first, at + __ffs(bits) - 1), last = at + 31 - __clz(bits);
    count += __popc(bits);
  }
  keys = {__reduce_min_sync(FULL_WARP, first), __reduce_max_sync(FULL_WARP, last) + 1};
  return __reduce_add_sync(FULL_WARP, count) != keys.end - keys.begin;
}

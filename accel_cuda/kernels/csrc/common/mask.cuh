// Which keys a query sees: causality, the sliding window and the key mask.
#pragma once

#include "common/layout.cuh"
#include "common/params.cuh"

struct KeyRange {
  int begin, end;
};

// The part of `keys` that a query at this position sees. All else here follows from this rule,
// and assumes that neither end falls as the position rises.
DEVICE KeyRange visible_keys(const Problem& p, KeyRange keys, int position) {
  return {max(keys.begin, position - p.window_left), min(keys.end, position + p.window_right + 1)};
}

// These take the positions of a first and a last query.
DEVICE KeyRange visible_to_any(const Problem& p, KeyRange keys, int first, int last) {
  return {visible_keys(p, keys, first).begin, visible_keys(p, keys, last).end};
}

DEVICE KeyRange visible_to_all(const Problem& p, KeyRange keys, int first, int last) {
  return {visible_keys(p, keys, last).begin, visible_keys(p, keys, first).end};
}

// Whether `count` keys from `key` all lie in the range. Only a window hides a tile's first keys.
template <class T>
DEVICE bool covers(KeyRange range, int key, int count) {
  return key + count <= range.end && (!T::WINDOWED || key >= range.begin);
}

// The mask of a thread's two rows.
template <class T>
struct Mask {
  KeyRange visible[2];
  int key_end;
  const u8* key_mask;  // a byte for each key, or null

  DEVICE Mask(const Problem& p, KeyRange keys, QueryRows<T> rows, const u8* key_mask = nullptr)
      : key_end(keys.end), key_mask(key_mask) {
    UNROLL for (int r = 0; r < 2; ++r) visible[r] = visible_keys(p, keys, rows.position(r));
  }

  // Sets the hidden scores to -inf, in a fragment of KEYS columns that starts at `key`.
  template <int KEYS>
  DEVICE void apply(float* scores, int key) const {
    static_assert(KEYS <= 32, "a row's keys are the bits of one word");
    u32 allowed = FULL_WARP;
    const int lane_key = key + lane_id();
    if (key_mask) allowed = __ballot_sync(FULL_WARP, lane_key < key_end && key_mask[lane_key]);
    auto before = [&](int limit) { return __funnelshift_lc(FULL_WARP, 0, max(limit - key, 0)); };
    UNROLL for (int r = 0; r < 2; ++r) {
      u32 bits = allowed & before(visible[r].end);
      if (T::WINDOWED) bits &= ~before(visible[r].begin);
      bits >>= first_column();
      UNROLL for (int i = 0; i < KEYS / 2; ++i) {
        if (row_of(i) == r && !(bits >> column_of(i) & 1)) scores[i] = -INF;
      }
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

// What the host passes, and what the warps of a block share.
//
// A tile in shared memory is a list of panels, each 64 columns (128 bytes) wide. Within a row, the
// 16-byte chunks are permuted by the row's number, as the copy engine and the tensor cores expect.

constexpr int TILE_ROWS = 64 * WARPGROUPS;
constexpr int TILE_TOKENS = TILE_ROWS / GROUP;
constexpr int K_PANELS = (HEAD + 63) / 64, V_PANELS = (VALUE_HEAD + 63) / 64;
constexpr int Q_PANELS = K_PANELS > V_PANELS ? K_PANELS : V_PANELS;  // the output leaves through it
constexpr int Q_PANEL_BYTES = TILE_ROWS * 128, KV_PANEL_BYTES = TILE_KEYS * 128;
constexpr int ITEM_STAGES = 4;

// A set for each launch that may run at once. Each count wraps back to zero as its launch ends.
__device__ u32 counters[COUNTER_SETS][COUNTERS];

// The field order is that of `launch.py`.
struct Call {
  const u16* q;
  u16* out;
  float* lse;
  const void* sinks;
  float* partials;      // [slots, heads, VALUE_HEAD]
  float2* partial_stats;  // [slots, heads]: a score in base 2, and the weights' sum against it
  const int* work;      // see worklist.py; null if dense
  union {
    int tile_tokens;  // if dense: up to TILE_TOKENS
    int merges_at;    // if not
  };
  int blocks_at;
  int kv_heads, sinks_are_wide;
  int batch, queries;  // if not dense: 1 and 0
  union {
    int keys;
    int max_merges;
  };
  union {
    int pieces;
    int work_ints;
  };
};

struct Params {
  TensorMap q_map, k_map, v_map;
  Call call;
  const u16* v;
  const unsigned char* mask;
  i64 q_outer, q_token, q_head, v_outer, v_token, v_head, mask_outer;  // strides, in elements
  int outers, left, right, counters;
  int entries, section;  // 0 if the work list says, as it does for a plan with a capacity
  float scale, cap_scale;  // scores times `scale` are in base 2
};

struct Merge {
  int token, first_slot, slots, unused;
};

// One entry of the schedule for one key head.
struct alignas(16) Item {
  int first_token, tokens, position;
  int begin, end;    // the keys that any of its queries sees
  int start, steps;  // the tiles that cover them
  int source, head, merge, piece;
  int has_holes;  // whether the mask hides a key between `begin` and `end`
};

template <int STAGES>
struct Ring {
  Barrier full[STAGES], empty[STAGES];

  DEVICE void init(int writers, int readers) {
    for (int i = 0; i < STAGES; ++i) full[i].init(writers), empty[i].init(readers);
  }
};

template <int STAGES>
struct Cursor {
  int stage = 0, parity = 0;

  DEVICE void wait_full(Ring<STAGES>& ring) { ring.full[stage].wait(parity); }
  DEVICE void wait_empty(Ring<STAGES>& ring) { ring.empty[stage].wait(parity ^ 1); }
  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
  DEVICE void release(Ring<STAGES>& ring) {
    ring.empty[stage].arrive_as_warp();
    advance();
  }
};

struct Shared {
  char q[Q_STAGES][Q_PANELS * Q_PANEL_BYTES];
  char k[KV_STAGES][K_PANELS * KV_PANEL_BYTES];
  char v[KV_STAGES][V_PANELS * KV_PANEL_BYTES];
  Item items[ITEM_STAGES];
  Ring<ITEM_STAGES> item_ring;
  Ring<Q_STAGES> q_ring;
  Ring<KV_STAGES> k_ring, v_ring;
  Barrier wants_item;
};
static_assert(sizeof(Shared) <= SHARED_BYTES, "variant.py sizes shared memory");

DEVICE u32 chunk_address(u32 tile, int panel_bytes, int row, int chunk) {
  return tile + chunk / 8 * panel_bytes + row * 128 + ((chunk ^ row) & 7) * 16;
}

DEVICE const Merge* merges_of(const Call& call) {
  return (const Merge*)(call.work + call.merges_at);
}

// The list leads to block ids and those to keys. This makes the first two trips to memory one.
DEVICE void prefetch_work(const Call& call) {
  u32 at = ((lane_id() * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x) * 32;
  if (at < call.work_ints) prefetch_line(call.work + at);
}

// In base 2.
DEVICE float sink_of(const Call& call, int head) {
  if (call.sinks_are_wide) return ((const float*)call.sinks)[head] * LOG2_E;
  return widen(((const u16*)call.sinks)[head]) * LOG2_E;
}

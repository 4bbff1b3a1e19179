// The kernel for steps whose sequences each have at most 16 rows of queries per key head. It waits
// for memory alone, so it is built to start and end quickly: each warp fetches its own keys, and
// blocks find their work and join their results themselves. `shares.py` describes the work.

constexpr int EIGHTS = WARP_KEYS / 8;
constexpr int UNCUT_KEYS = 16 * WARP_KEYS;  // up to which a join would cost more than it saves
constexpr int RUNS = WARP_KEYS / RUN_KEYS, WARP_PANEL_BYTES = WARP_KEYS * 128;
constexpr int WARP_TILE_BYTES = (K_PANELS + V_PANELS) * WARP_PANEL_BYTES;
constexpr int INNER = (HEAD + 15) / 16, COLUMNS = (VALUE_HEAD + 15) / 16 * 2;

// The field order is that of `launch.py`.
struct Decode {
  TensorMap k_map, v_map;
  Call call;
  void* team_parts;     // [key heads, 2 * teams] of PartRows
  i64 q_token, q_head;  // strides, in elements
  int sequences_at, sequences, tokens, left, right, counters;
  float scale, cap_scale;
};

struct alignas(16) Sequence {
  int first_step, first_token, keys, source;
};

// One row of a warp's or a team's result.
struct PartRow {
  float4 columns[2 * COLUMNS];
  float2 top_and_total;
};
using PartRows = PartRow[DECODE_ROWS];

// After it come a tile for each warp, keys and then values, and a part for each warp.
struct alignas(1024) DecodeControl {
  Barrier full[DECODE_WARPS][2];  // of keys, of values
  int sequence, first, end;
};
static_assert(sizeof(PartRows) <= PART_BYTES, "variant.py sizes shared memory and scratch");

DEVICE int warps() { return blockDim.x / 32; }

// One warp's keys in one step.
struct Place {
  Sequence own;
  int index, step, end_step, tokens;
  int begin, key;  // the first key that any query sees, and the warp's first
  int blocks[RUNS];

  DEVICE void find_sequence(const Decode& d) {
    const Sequence* listed = (const Sequence*)(d.call.work + d.sequences_at);
    Sequence next;
    do own = listed[++index], next = listed[index + 1];
    while (next.first_step <= step);
    end_step = next.first_step, tokens = next.first_token - own.first_token;
    begin = WINDOWED ? max(own.keys - tokens - d.left, 0) : 0;
    key = begin / RUN_KEYS * RUN_KEYS;
    key += ((step - own.first_step) * warps() + threadIdx.x / 32) * WARP_KEYS;
  }

  DEVICE void find_blocks(const Decode& d) {
    const int* table = d.call.work + d.call.blocks_at + own.source;
    UNROLL for (int i = 0; i < RUNS; ++i) {
      int first = key + i * RUN_KEYS;
      blocks[i] = first < own.keys ? table[(u32)first / BLOCK_SIZE] : -1;
    }
  }

  DEVICE void advance(const Decode& d, int end) {
    key += warps() * WARP_KEYS;
    if (++step == end_step && step < end) find_sequence(d);
    find_blocks(d);
  }

  template <bool VALUES>
  DEVICE void fetch(const Decode& d, u32 tile, Barrier& full) const {
    constexpr int PANELS = VALUES ? V_PANELS : K_PANELS;
    __syncwarp();
    if (!elected()) return;
    full.arrive_expecting(PANELS * WARP_PANEL_BYTES);
    UNROLL for (int n = 0; n < PANELS * RUNS; ++n) {
      const u32 token = (u32)(key + n % RUNS * RUN_KEYS) % BLOCK_SIZE;
      copy_box(tile + n * RUN_KEYS * 128, VALUES ? d.v_map : d.k_map, full, n / RUNS * 64, token,
               blockIdx.x, blocks[n % RUNS], true);
    }
  }
};

DEVICE bool is_uncut(int steps) { return (u64)steps * warps() * WARP_KEYS <= UNCUT_KEYS; }

// A warp's attention over its keys of one sequence. A thread holds two rows of each product.
struct Attention {
  uint4 q[INNER];
  float scores[EIGHTS][4], outputs[COLUMNS][4], top[2], sum[2];

  DEVICE void load_queries(const Decode& d, const Place& at) {
    const u32* rows[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      u32 row = min(lane_id() / 4 + 8 * r, at.tokens * GROUP - 1);
      rows[r] = (const u32*)(d.call.q + (at.own.first_token + row / GROUP) * d.q_token +
                             (blockIdx.x * GROUP + row % GROUP) * d.q_head) + lane_id() % 4;
    }
    UNROLL for (int i = 0; i < INNER; ++i) {
      auto pair = [&](int r, int eight) { return 8 * eight < HEAD ? rows[r][4 * eight] : 0; };
      q[i] = {pair(0, 2 * i), pair(1, 2 * i), pair(0, 2 * i + 1), pair(1, 2 * i + 1)};
    }
  }

  DEVICE void clear() {
    UNROLL for (int i = 0; i < COLUMNS * 4; ++i) outputs[i / 4][i % 4] = 0.f;
    top[0] = top[1] = NO_SCORE, sum[0] = sum[1] = 0.f;
  }

  DEVICE void score(u32 keys) {
    const u32 lane = lane_id();
    UNROLL for (int i = 0; i < EIGHTS * 4; ++i) scores[i / 4][i % 4] = 0.f;
    UNROLL for (int i = 0; i < INNER; ++i) {
      UNROLL for (int e = 0; e < EIGHTS; e += 2) {
        u32 row = 8 * e + lane / 16 * 8 + lane % 8, chunk = 2 * i + lane / 8 % 2;
        uint4 k = load_matrices<false>(chunk_address(keys, WARP_PANEL_BYTES, row, chunk));
        add_product(scores[e], q[i], k.x, k.y), add_product(scores[e + 1], q[i], k.z, k.w);
      }
    }
  }

  DEVICE void add_values(const Decode& d, const Place& at, u32 values) {
    const u32 lane = lane_id();
    UNROLL for (int i = 0; i < EIGHTS * 4; ++i) {
      float& x = scores[i / 4][i % 4];
      x = __fmul_rn(SOFTCAP ? capped(x, d.cap_scale) : x, d.scale);
    }
    const bool is_clear = at.key + WARP_KEYS <= at.own.keys - at.tokens &&
                          (!WINDOWED || at.key >= at.own.keys - 1 - d.left);
    if (!is_clear) hide(d, at, values);
    weigh();
    UNROLL for (int e = 0; e < EIGHTS; e += 2) {
      const float *low = scores[e], *high = scores[e + 1];
      const uint4 weights = {pack(low[0], low[1]), pack(low[2], low[3]), pack(high[0], high[1]),
                             pack(high[2], high[3])};
      UNROLL for (int i = 0; i < COLUMNS; i += 2) {
        u32 row = 8 * e + lane % 16, chunk = i + lane / 16;
        uint4 v = load_matrices<true>(chunk_address(values, WARP_PANEL_BYTES, row, chunk));
        add_product(outputs[i], weights, v.x, v.y), add_product(outputs[i + 1], weights, v.z, v.w);
      }
    }
  }

  // A weight of zero would not hide a NaN, so values that no row sees are cleared.
  DEVICE void hide(const Decode& d, const Place& at, u32 values) {
    UNROLL for (int i = 0; i < EIGHTS * 4; ++i) {
      int key = at.key + column_of(i) + lane_id() % 4 * 2;
      int position = at.own.keys - at.tokens + (lane_id() / 4 + i / 2 % 2 * 8) / GROUP;
      bool is_seen = key < min(at.own.keys, position + d.right + 1) &&
                     (!WINDOWED || key >= position - d.left);
      if (!is_seen) scores[i / 4][i % 4] = -INFINITE;
    }
    UNROLL for (int i = 0; i < WARP_KEYS / 4; ++i) {
      int key = at.key + 4 * i + lane_id() / 8;
      if (key < at.own.keys && (!WINDOWED || key >= at.begin)) continue;
      UNROLL for (int panel = 0; panel < V_PANELS; ++panel) {
        clear_16_bytes(values + panel * WARP_PANEL_BYTES + (32 * i + lane_id()) * 16);
      }
    }
    fence_for_tensor_cores();  // the next copy must not overtake those stores
    __syncwarp();
  }

  // As in softmax.cuh, `top` is raised only for a score that passes it by HEADROOM.
  DEVICE void weigh() {
    float most[2] = {-INFINITE, -INFINITE};
    UNROLL for (int i = 0; i < EIGHTS * 4; ++i) {
      most[i / 2 % 2] = fmaxf(most[i / 2 % 2], scores[i / 4][i % 4]);
    }
    if (__any_sync(WHOLE_WARP, fmaxf(most[0] - top[0], most[1] - top[1]) > HEADROOM)) {
      float shrink[2];
      UNROLL for (int r = 0; r < 2; ++r) {
        float seen = across_row(most[r], true), raised = seen - top[r] > HEADROOM ? seen : top[r];
        shrink[r] = fast_exp2(top[r] - raised);
        top[r] = raised, sum[r] *= shrink[r];
      }
      UNROLL for (int i = 0; i < COLUMNS * 4; ++i) outputs[i / 4][i % 4] *= shrink[i / 2 % 2];
    }
    UNROLL for (int i = 0; i < EIGHTS * 4; ++i) {
      float& x = scores[i / 4][i % 4];
      sum[i / 2 % 2] += x = fast_exp2(x - top[i / 2 % 2]);
    }
  }

  DEVICE void hand_over(PartRows& part, u32 rows) const {
    UNROLL for (int r = 0; r < 2; ++r) {
      const float total = across_row(sum[r], false);
      const u32 row = lane_id() / 4 + 8 * r, quarter = lane_id() % 4;
      if (row >= rows) continue;
      if (quarter == 0) part[row].top_and_total = {top[r], total};
      UNROLL for (int i = 0; i < COLUMNS; ++i) {
        ((float2*)part[row].columns)[4 * i + quarter] = {outputs[i][2 * r], outputs[i][2 * r + 1]};
      }
    }
  }
};

// Joins the warps' parts. If teams share the sequence, the last to end goes round again and joins
// theirs: the same instructions, which are by then in the cache.
DEVICE void join_parts(const Decode& d, const PartRows* parts, const Place& at, u32 share) {
  const Call& call = d.call;
  const u32 head = blockIdx.x, cells = at.tokens * GROUP * QUADS;
  u32 first_team = blockIdx.y, teams = 1;
  const u32 first_step = first_team * share;
  const bool is_within = at.own.first_step >= first_step && at.end_step <= first_step + share;
  if (!is_within && !is_uncut(at.end_step - at.own.first_step)) {
    first_team = at.own.first_step / share, teams = (at.end_step - 1) / share - first_team + 1;
  }
  PartRows* of_teams = (PartRows*)d.team_parts + 2 * (head * gridDim.y + first_team);
  __syncthreads();
  bool is_final = teams == 1;
  _Pragma("unroll 1") for (u32 count = warps();; parts = of_teams, count = teams) {
    _Pragma("unroll 1") for (u32 cell = threadIdx.x; cell < cells; cell += blockDim.x) {
      const u32 row = cell / QUADS, quad = cell % QUADS, own_head = head * GROUP + row % GROUP;
      Part sum = is_final ? Part::of_sink(call, own_head) : Part{};
      sum.add<DECODE_WARPS>(count, [&](int i) {
        const float2 scalars = parts[i][row].top_and_total;
        return Part{scalars.x, scalars.y, parts[i][row].columns[quad]};
      });
      if (is_final) {
        i64 token = at.own.first_token + row / GROUP;
        sum.store(call, token * call.kv_heads * GROUP + own_head, quad);
      } else {
        PartRow& own = of_teams[blockIdx.y - first_team][row];
        own.columns[quad] = sum.columns;
        if (quad == 0) own.top_and_total = {sum.top, sum.total};
      }
    }
    __syncthreads();
    if (is_final) return;
    u32* arrivals = &counters[d.counters][first_team * call.kv_heads + head];
    is_final = __syncthreads_or(threadIdx.x == 0 && count_in(arrivals, teams - 1) == teams - 1);
    if (!is_final) return;
  }
}

DEVICE void clear_padding(const Decode& d, int first_token) {
  const u32 heads = d.call.kv_heads * GROUP, blocks = gridDim.x * gridDim.y;
  for (int token = first_token + blockIdx.y * gridDim.x + blockIdx.x; token < d.tokens;
       token += blocks) {
    _Pragma("unroll 1") for (u32 cell = threadIdx.x; cell < heads * QUADS; cell += blockDim.x) {
      const u32 head = cell / QUADS;
      Part::of_sink(d.call, head).store(d.call, (i64)token * heads + head, cell % QUADS);
    }
  }
}

// The team's steps, and a sequence at or before its first. An uncut one goes to the team in whose
// share it begins.
DEVICE void find_share(const Decode& d, const Sequence* listed, int share, DecodeControl& control) {
  const int first = blockIdx.y * share, end = first + share;
  _Pragma("unroll 1") for (int i = threadIdx.x; i <= d.sequences; i += blockDim.x) {
    const bool is_past = i == d.sequences;
    const int from = listed[i].first_step, to = is_past ? 0x7fffffff : listed[i + 1].first_step;
    auto boundary = [&](int step) {
      return is_past ? from : step > from && is_uncut(to - from) ? to : step;
    };
    if ((from <= first) & (first < to)) control.sequence = i, control.first = boundary(first);
    if ((from <= end) & (end < to)) control.end = boundary(end);
  }
  __syncthreads();
}

// A block per key head and team.
extern "C" __global__ void __launch_bounds__(32 * DECODE_WARPS, 1)
    decode(const __grid_constant__ Decode d) {
  extern __shared__ __align__(1024) char memory[];
  DecodeControl& control = *(DecodeControl*)memory;
  const int warp = uniform(threadIdx.x / 32);
  const u32 keys = address(&control + 1) + warp * WARP_TILE_BYTES;
  const u32 values = keys + K_PANELS * WARP_PANEL_BYTES;
  PartRows* parts = (PartRows*)((char*)(&control + 1) + warps() * WARP_TILE_BYTES);
  auto& [has_keys, has_values] = control.full[warp];
  if (lane_id() == 0) {
    if (warp < 2) prefetch(warp ? d.v_map : d.k_map);
    has_keys.init(1), has_values.init(1);
    fence_for_tensor_cores();
  }
  if (warp == 0) prefetch_work(d.call);
  let_next_kernel_start();
  wait_for_previous_kernel();
  const Sequence* listed = (const Sequence*)(d.call.work + d.sequences_at);
  const int share = d.call.work[3], real_tokens = listed[d.sequences].first_token;
  find_share(d, listed, share, control);
  if (!share) return merge_slots(d.call);  // a graph's step that went to `attend`
  const int end = control.end;
  Place next;
  next.index = control.sequence - 1, next.step = control.first;
  if (next.step < end) {
    Attention attention;
    next.find_sequence(d);
    next.find_blocks(d);
    attention.load_queries(d, next);
    next.fetch<false>(d, keys, has_keys), next.fetch<true>(d, values, has_values);
    attention.clear();
    _Pragma("unroll 1") for (int parity = 0; next.step < end; parity ^= 1) {
      const Place at = next;
      next.advance(d, end);
      has_keys.wait(parity);
      attention.score(keys);
      if (next.step < end) next.fetch<false>(d, keys, has_keys);
      has_values.wait(parity);
      if (at.key < at.own.keys) attention.add_values(d, at, values);
      if (next.step < end) next.fetch<true>(d, values, has_values);
      if (next.step < min(end, at.end_step)) continue;
      attention.hand_over(parts[warp], at.tokens * GROUP);
      if (next.step < end) attention.load_queries(d, next);
      join_parts(d, parts, at, share);
      attention.clear();
    }
  }
  clear_padding(d, real_tokens);
}

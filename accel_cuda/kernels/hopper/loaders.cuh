// The three warps that bring queries, keys and values into shared memory.

constexpr int CLAIM_STEPS_AHEAD = 2;          // enough to hide the claim's trips to memory
constexpr int DECODE_TOKENS = 4;              // up to which no other item reads the same keys
constexpr int BOXES = TILE_KEYS / BOX_KEYS;  // each lane copies one
constexpr int BOX_BYTES = BOX_KEYS * 128;    // per panel

// By the copy engine as far as its boxes fit the tile. Rows past the item's reach no output.
DEVICE void load_queries(const Params& p, Shared& shared) {
  constexpr int BOX_ROWS = BOX_TOKENS * GROUP;
  const u32 lane = lane_id();
  Cursor<ITEM_STAGES> items;
  Cursor<Q_STAGES> cursor;
  for (;; items.release(shared.item_ring), cursor.advance()) {
    items.wait_full(shared.item_ring);
    const Item& item = shared.items[items.stage];
    if (!item.tokens) break;
    const bool gathers = PAGED && item.first_token < 0;
    const u32 tile = address(shared.q[cursor.stage]), tokens = item.steps ? item.tokens : 0;
    const u32 rows = tokens * GROUP;
    const u32 boxes =
        gathers ? 0 : min((tokens + BOX_TOKENS - 1) / BOX_TOKENS, TILE_ROWS / BOX_ROWS);
    const int outer = DENSE ? item.source : 0, first = item.first_token - outer * p.call.queries;
    Barrier& full = shared.q_ring.full[cursor.stage];
    cursor.wait_empty(shared.q_ring);
    fence_for_tensor_cores();  // the output went through this tile
    if (lane < boxes) {
      full.expect(K_PANELS * BOX_ROWS * 128);
      UNROLL for (int panel = 0; panel < K_PANELS; ++panel) {
        u32 to = tile + panel * Q_PANEL_BYTES + lane * BOX_ROWS * 128;
        copy_box(to, p.q_map, full, panel * 64, item.head * GROUP, first + lane * BOX_TOKENS,
                 outer);
      }
    }
    const u16* q = p.call.q + outer * p.q_outer + item.head * GROUP * p.q_head;
    int row_tokens[TILE_ROWS / 32];  // read together, as memory is slow while keys stream in
    UNROLL for (int i = 0; i < TILE_ROWS / 32; ++i) {
      int token = min(32 * i + lane, item.tokens * GROUP - 1) / GROUP;
      row_tokens[i] = gathers ? merges_of(p.call)[item.merge + token].token : first + token;
    }
    UNROLL for (u32 base = 0; base < TILE_ROWS; base += 32) {
      if (base + 32 <= boxes * BOX_ROWS || base >= rows || boxes * BOX_ROWS >= rows) continue;
      u32 own = min(base + lane, rows - 1);
      int token = row_tokens[base / 32];
      u64 own_row = (u64)(q + token * p.q_token + own % GROUP * p.q_head);
      _Pragma("unroll 1") for (u32 i = 0; i < min(rows - base, 32); i += 4) {
        const u16* from = (const u16*)__shfl_sync(WHOLE_WARP, own_row, i + lane / 8);
        u32 row = base + i + lane / 8;
        UNROLL for (int panel = 0; panel < K_PANELS; ++panel) {
          u32 chunk = panel * 8 + lane % 8, to = chunk_address(tile, Q_PANEL_BYTES, row, chunk);
          bool is_real = chunk * 8 < HEAD;
          if (row < rows && row >= boxes * BOX_ROWS) {
            copy_16_bytes(to, from + is_real * chunk * 8, is_real);
          }
        }
      }
    }
    if (boxes * BOX_ROWS < rows) wait_for_copies(), fence_for_tensor_cores();
    full.arrive_as_warp();
  }
}

// A hidden key's weight is zero, but zero times NaN is not. So a box of values that is only partly
// in the item's range is copied row by row, with zeros for the rest.
DEVICE void copy_partial_box(const Params& p, const Item& item, u32 to, int key, int token,
                             int outer) {
  constexpr int CHUNKS = V_PANELS * 8;
  bool exists = (u32)outer < (u32)p.outers;
  const u16* first = p.v + outer * p.v_outer + token * p.v_token + item.head * p.v_head;
  int begin = item.begin - key, end = exists ? item.end - key : 0;
  _Pragma("unroll 1") for (int i = lane_id(); i < BOX_KEYS * CHUNKS; i += 32) {
    int row = (u32)i / CHUNKS, chunk = (u32)i % CHUNKS;
    bool is_real = row >= begin && row < end && chunk * 8 < VALUE_HEAD;
    const u16* from = is_real ? first + row * p.v_token + chunk * 8 : p.v;
    copy_16_bytes(chunk_address(to, KV_PANEL_BYTES, row, chunk), from, is_real);
  }
}

template <bool VALUES>
DEVICE void load_tiles(const Params& p, Shared& shared) {
  constexpr int PANELS = VALUES ? V_PANELS : K_PANELS;
  Ring<KV_STAGES>& ring = VALUES ? shared.v_ring : shared.k_ring;
  const TensorMap& map = VALUES ? p.v_map : p.k_map;
  const bool has_box = lane_id() < BOXES;
  Cursor<ITEM_STAGES> items;
  Cursor<KV_STAGES> cursor;
  for (;; items.release(shared.item_ring)) {
    items.wait_full(shared.item_ring);
    const Item& item = shared.items[items.stage];
    if (!item.tokens) break;
    const int end = item.end, source = item.source;
    const bool is_decode = item.tokens <= DECODE_TOKENS && item.tokens < TILE_TOKENS;
    auto outer_of = [&](int key) {
      if (!has_box || key >= end) return -1;
      if (PAGED) return p.call.work[p.call.blocks_at + source + (u32)key / BLOCK_SIZE];
      return DENSE ? source : 0;
    };
    int key = item.start + lane_id() * BOX_KEYS, next_outer = outer_of(key);
    int left = item.steps, claim_at = min(left, CLAIM_STEPS_AHEAD);
    for (;; --left, key += TILE_KEYS, cursor.advance()) {
      if (!VALUES && left == claim_at) shared.wants_item.arrive_as_warp();
      if (!left) break;
      int outer = next_outer, token = PAGED ? (u32)key % BLOCK_SIZE : DENSE ? key : source + key;
      next_outer = outer_of(key + TILE_KEYS);
      u32 tile = address(VALUES ? shared.v[cursor.stage] : shared.k[cursor.stage]);
      Barrier& full = ring.full[cursor.stage];
      bool is_copied = has_box && (VALUES || key < end);
      cursor.wait_empty(ring);
      if (VALUES && !DENSE) {
        bool is_partial = has_box && key < end && (key + BOX_KEYS > end || key < item.begin);
        is_copied &= !is_partial;
        for (u32 boxes = __ballot_sync(WHOLE_WARP, is_partial); boxes; boxes &= boxes - 1) {
          int box = __ffs(boxes) - 1;
          auto of_box = [&](int value) { return __shfl_sync(WHOLE_WARP, value, box); };
          copy_partial_box(p, item, tile + box * BOX_BYTES, of_box(key), of_box(token),
                           of_box(outer));
          full.hold_for_copies();
        }
        __syncwarp();
      }
      int bytes = __popc(__ballot_sync(WHOLE_WARP, is_copied)) * PANELS * BOX_BYTES;
      if (lane_id() == 0) full.arrive_expecting(bytes);
      __syncwarp();
      if (is_copied) {
        UNROLL for (int panel = 0; panel < PANELS; ++panel) {
          u32 to = tile + panel * KV_PANEL_BYTES + lane_id() * BOX_BYTES;
          copy_box(to, map, full, panel * 64, token, item.head, outer, PAGED && is_decode);
        }
      }
      __syncwarp();
    }
  }
  wait_for_copies();
}

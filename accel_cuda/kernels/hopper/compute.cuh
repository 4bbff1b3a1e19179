// The warpgroups that multiply. Each takes 64 rows of an item. While the tensor cores run one
// group's products another does its softmax, and within a group the softmax of one tile of keys
// overlaps the product with the previous tile's values.

// A tile's address, the bytes between its panels and between its groups of 8 rows, its swizzle.
DEVICE u64 describe(u32 tile, int offset, int panel_bytes = 16) {
  u32 low = tile / 16 + (offset / 16 + (panel_bytes / 16 << 16));
  return (u64)(1024 / 16 | 1u << 30) << 32 | low;
}

struct Warpgroup {
  const Params& p;
  Shared& shared;
  const int index, warp;  // the group's among the groups, and this warp's in the group
  Cursor<Q_STAGES> q;
  Cursor<KV_STAGES> k, v;

  // The groups pass a token around, so that their products reach the tensor cores in turn.
  DEVICE void take_turn() { asm volatile("bar.sync %0, 256;" ::"r"(1 + index) : "memory"); }
  DEVICE void pass_turn() {
    asm volatile("bar.arrive %0, 256;" ::"r"(index + 1 == WARPGROUPS ? 1 : index + 2) : "memory");
  }

  DEVICE void start_scores(float (&scores)[SCORES], u32 queries) {
    u32 keys = address(shared.k[k.stage]);
    begin_products();
    UNROLL for (int i = 0; i < (HEAD + 15) / 16; ++i) {
      u64 a = describe(queries, i / 4 * Q_PANEL_BYTES + i % 4 * 32);
      u64 b = describe(keys, i / 4 * KV_PANEL_BYTES + i % 4 * 32);
      if (i == 0) set_scores(scores, a, b);
      else add_scores(scores, a, b);
    }
    end_products();
  }

  DEVICE void start_outputs(float (&outputs)[OUTPUTS], u32 (&weights)[SCORES / 2]) {
    u32 values = address(shared.v[v.stage]);
    pin(outputs);
    begin_products();
    UNROLL for (int i = 0; i < TILE_KEYS / 16; ++i) {
      add_outputs(outputs, weights + 4 * i, describe(values, i * 16 * 128, KV_PANEL_BYTES));
    }
    end_products();
  }

  DEVICE void attend(const Item& item, int steps, int block, bool takes_turns) {
    const int warp_row = block * 64 + warp * 16, row = warp_row + lane_id() / 4;
    float outputs[OUTPUTS] = {};
    Softmax softmax;
    if (steps) {
      float scores[SCORES];
      u32 weights[SCORES / 2];
      const u32 queries = address(shared.q[q.stage]) + block * 64 * 128;
      // All of the warp's rows see all keys of a tile that starts between these two.
      const int first_position = item.position + (u32)warp_row / GROUP;
      const int last_clear = uniform(min(item.end, first_position + p.right + 1) - TILE_KEYS);
      const int first_clear = uniform(max(item.begin, first_position + 15 / GROUP + 1 - p.left));
      const bool has_holes = MASKED && uniform(item.has_holes);
      int key = uniform(item.start);
      auto weigh = [&] {
        if (SOFTCAP) cap_scores(scores, p.cap_scale);
        if (key > last_clear) hide_keys<true>(scores, p, item, row, key);
        if (WINDOWED && key < first_clear) hide_keys<false>(scores, p, item, row, key);
        if (has_holes) hide_holes(scores, p, item, key);
        softmax.weigh(scores, p.scale);
        key += TILE_KEYS;
      };
      auto narrow = [&] {
        UNROLL for (int i = 0; i < SCORES / 2; ++i) weights[i] = pack(scores[2 * i], scores[2 * i + 1]);
      };

      k.wait_full(shared.k_ring);
      start_scores(scores, queries);
      wait_for_product<0>(scores);
      k.release(shared.k_ring);
      weigh();
      narrow();
      _Pragma("unroll 1") for (int step = 1; step < steps; ++step) {
        k.wait_full(shared.k_ring);
        if (takes_turns) take_turn();
        start_scores(scores, queries);
        v.wait_full(shared.v_ring);
        if (PAGED && WINDOWED && step == 1) fence_for_tensor_cores();
        start_outputs(outputs, weights);
        if (takes_turns) pass_turn();
        wait_for_product<1>(scores);
        k.release(shared.k_ring);
        weigh();
        pin(scores);
        // It has long been full. The branch stops the assembler from moving the wait up.
        if (OVERLAPS) v.wait_full(shared.v_ring);
        wait_for_product<0>(outputs);
        v.release(shared.v_ring);
        narrow();
        softmax.rescale(outputs);
      }
      v.wait_full(shared.v_ring);
      if (!DENSE) fence_for_tensor_cores();
      start_outputs(outputs, weights);
      wait_for_product<0>(outputs);
      v.release(shared.v_ring);
    }
    if (warp_row >= uniform(item.tokens * GROUP)) return;
    if (uniform(item.piece) < 0) store_output(item, outputs, softmax, warp_row);
    else store_partial(item, outputs, softmax, row);
  }

  // Through the warp's own rows of the query tile, to write whole lines of memory.
  DEVICE void store_output(const Item& item, float (&outputs)[OUTPUTS], Softmax& softmax,
                           u32 warp_row) {
    const Call& call = p.call;
    const u32 heads = call.kv_heads * GROUP, rows = item.tokens * GROUP, lane = lane_id();
    const i64 first = (i64)item.first_token * heads + item.head * GROUP;
    auto place = [&](u32 row) { return row / GROUP * heads + row % GROUP; };
    float factor[2];
    UNROLL for (int r = 0; r < 2; ++r) {
      u32 row = warp_row + lane / 4 + 8 * r;
      bool has_sink = SINKS && call.sinks;
      factor[r] = softmax.finish(r, has_sink ? sink_of(call, item.head * GROUP + row % GROUP) : -INFINITE);
      if (call.lse && row < rows && lane % 4 == 0) call.lse[first + place(row)] = softmax.top[r] * LN_2;
    }
    const u32 tile = address(shared.q[q.stage]);
    UNROLL for (int i = 0; i < (VALUE_HEAD + 15) / 16; ++i) {
      auto pair = [&](int j) {
        return pack(outputs[8 * i + 2 * j] * factor[j % 2], outputs[8 * i + 2 * j + 1] * factor[j % 2]);
      };
      u32 to = chunk_address(tile, Q_PANEL_BYTES, warp_row + lane % 16, 2 * i + lane / 16);
      store_matrices(to, pair(0), pair(1), pair(2), pair(3));
    }
    __syncwarp();
    constexpr int CHUNKS = VALUE_HEAD / 8, ROUNDS = (CHUNKS + 1) / 2;
    uint4* out = (uint4*)call.out + first * CHUNKS;
    uint4 chunks[ROUNDS];
    UNROLL for (int i = 0; i < ROUNDS; ++i) {
      u32 at = min(i * 32 + lane, 16 * CHUNKS - 1);
      chunks[i] = load_16_bytes(chunk_address(tile, Q_PANEL_BYTES, warp_row + at / CHUNKS, at % CHUNKS));
    }
    UNROLL for (int i = 0; i < ROUNDS; ++i) {
      u32 at = min(i * 32 + lane, 16 * CHUNKS - 1), row = warp_row + at / CHUNKS;
      if (row < rows) out[place(row) * CHUNKS + at % CHUNKS] = chunks[i];
    }
  }

  DEVICE void store_partial(const Item& item, float (&outputs)[OUTPUTS], Softmax& softmax,
                            u32 first_row) {
    const Call& call = p.call;
    UNROLL for (int r = 0; r < 2; ++r) {
      u32 row = first_row + 8 * r, token = row / GROUP;
      float factor = softmax.finish(r, -INFINITE);
      if (token >= item.tokens) continue;
      int slot = DENSE ? (item.first_token + token) * call.pieces
                       : merges_of(call)[item.merge + token].first_slot;
      i64 place = ((i64)(slot + item.piece) * call.kv_heads + item.head) * GROUP + row % GROUP;
      if (lane_id() % 4 == 0) call.partial_lses[place] = softmax.top[r];
      float2* to = (float2*)(call.partials + place * VALUE_HEAD) + lane_id() % 4;
      UNROLL for (int i = 0; i < VALUE_HEAD / 8; ++i) {
        to[4 * i] = {outputs[4 * i + 2 * r] * factor, outputs[4 * i + 2 * r + 1] * factor};
      }
    }
  }

  // A group with no rows still follows the rings, or it would lose count of their phases.
  DEVICE void sit_out(int steps) {
    _Pragma("unroll 1") for (int step = 0; step < steps; ++step) {
      k.wait_full(shared.k_ring);
      k.release(shared.k_ring);
      v.wait_full(shared.v_ring);
      v.release(shared.v_ring);
    }
  }

  DEVICE void run() {
    if (TAKES_TURNS && index == WARPGROUPS - 1) pass_turn();
    Cursor<ITEM_STAGES> items;
    // Small items go to the groups in rotation, so that one's start overlaps another's end.
    for (int block = index;; items.release(shared.item_ring)) {
      items.wait_full(shared.item_ring);
      const Item& item = shared.items[items.stage];
      const int blocks = uniform((item.tokens * GROUP + 63) / 64), steps = uniform(item.steps);
      if (!blocks) break;
      q.wait_full(shared.q_ring);
      if (block < blocks) attend(item, steps, block, TAKES_TURNS && blocks == WARPGROUPS);
      else sit_out(steps);
      q.release(shared.q_ring);
      block += block < blocks ? WARPGROUPS - blocks : -blocks;
    }
  }
};

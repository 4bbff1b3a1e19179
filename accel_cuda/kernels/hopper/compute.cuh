// The warpgroups that multiply. Each takes 64 rows of an item. While the tensor cores run one
// group's products, another does its softmax.

// A tile's address, the bytes between its panels and between its groups of 8 rows, its swizzle.
DEVICE u64 describe(u32 tile, int offset, int panel_bytes = 16) {
  u32 low = tile / 16 + (offset / 16 + (panel_bytes / 16 << 16));
  return (u64)(1024 / 16 | 1u << 30) << 32 | low;
}

constexpr bool TAKES_TURNS = WARPGROUPS > 2;

struct Warpgroup {
  const Params& p;
  Shared& shared;
  const int index, warp;  // the group's among the groups, and this warp's in the group
  Cursor<Q_STAGES> q;
  Cursor<KV_STAGES> k, v;

  // Three or more groups pass a token around, so that their products reach the tensor cores in
  // turn. Two fall into turns by themselves.
  DEVICE void take_turn() { asm volatile("bar.sync %0, 256;" ::"r"(1 + index) : "memory"); }
  DEVICE void pass_turn() {
    asm volatile("bar.arrive %0, 256;" ::"r"(index + 1 == WARPGROUPS ? 1 : index + 2) : "memory");
  }

  DEVICE void start_scores(Scores& scores, u32 queries) {
    u32 keys = address(shared.k[k.stage]);
    UNROLL for (int i = 0; i < (HEAD + 15) / 16; ++i) {
      u64 a = describe(queries, i / 4 * Q_PANEL_BYTES + i % 4 * 32);
      u64 b = describe(keys, i / 4 * KV_PANEL_BYTES + i % 4 * 32);
      if (i == 0) set_scores(scores, a, b);
      else add_scores(scores, a, b);
    }
  }

  DEVICE void start_outputs(Outputs& outputs, const Weights& weights, int strip) {
    u32 values = address(shared.v[v.stage]);
    UNROLL for (int i = 2 * strip; i < 2 * strip + 2; ++i) {
      add_outputs(outputs, weights + 4 * i, describe(values, i * 16 * 128, KV_PANEL_BYTES));
    }
  }

  DEVICE void attend(const Item& item, int block, bool takes_turns) {
    const u32 warp_row = block * 64 + warp * 16, q_tile = address(shared.q[q.stage]);
    const u32 queries = q_tile + block * 64 * 128;
    const int steps = item.steps;
    const int end = min(item.end, item.position + (block * 64 + 63) / GROUP + p.right + 1);
    Sight sight(p, item, warp_row);
    Outputs outputs = {};
    Softmax softmax;
    int slots[2];
    auto finish = [&] {
      UNROLL for (int r = 0; r < 2; ++r) {
        u32 row = sight.row + 8 * r;
        softmax.sum[r] = across_row(softmax.sum[r], false);
        if (item.piece >= 0) {
          slots[r] = first_slot(p.call, item, row);
          continue;
        }
        bool has_sink = SINKS && p.call.sinks;
        softmax.finish(r, has_sink ? sink_of(p.call, item.head * GROUP + row % GROUP) : -INFINITE);
      }
    };
    if (steps) {
      Scores scores;
      Weights weights;
      int key = item.start;
      k.wait_full(shared.k_ring);
      begin_products();
      start_scores(scores, queries);
      end_products();
      wait_for_products();
      pin(scores);
      k.release(shared.k_ring);
      if (SOFTCAP) cap_scores(scores, p.cap_scale);
      softmax.weigh<true>(scores, weights, outputs, p, item, sight, key);
      _Pragma("unroll 1") for (int step = 1; step < steps; ++step) {
        key += TILE_KEYS;
        k.wait_full(shared.k_ring);
        v.wait_full(shared.v_ring);
        if (PAGED && WINDOWED && step == 1) fence_for_tensor_cores();
        if (takes_turns) take_turn();
        pin(outputs);
        begin_products();
        start_scores(scores, queries);
        UNROLL for (int strip = 0; strip < STRIPS; ++strip) start_outputs(outputs, weights, strip);
        end_products();
        if (takes_turns) pass_turn();
        wait_for_products();
        pin(scores), pin(outputs);
        k.release(shared.k_ring);
        v.release(shared.v_ring);
        if (SOFTCAP) cap_scores(scores, p.cap_scale);
        if (!sight.is_clear(key, TILE_KEYS) || !softmax.weigh_quickly(scores, weights, p.scale)) {
          softmax.weigh<false>(scores, weights, outputs, p, item, sight, key);
        }
      }
      v.wait_full(shared.v_ring);
      if (!DENSE) fence_for_tensor_cores();
      pin(outputs);
      UNROLL for (int strip = 0; strip < STRIPS; ++strip) {
        if (strip && key + 32 * strip >= end) break;
        begin_products();
        start_outputs(outputs, weights, strip);
        end_products();
      }
      finish();
      wait_for_products();
      pin(outputs);
      v.release(shared.v_ring);
    } else {
      finish();
    }
    if (warp_row >= item.tokens * GROUP) return;
    if (item.piece < 0) store_output(p.call, item, outputs, softmax, q_tile, warp_row);
    else store_partial(p.call, item, outputs, softmax, slots, sight.row);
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
      const int blocks = (u32)(item.tokens * GROUP + 63) / 64;
      if (!blocks) break;
      q.wait_full(shared.q_ring);
      if (block < blocks) attend(item, block, TAKES_TURNS && blocks == WARPGROUPS);
      else sit_out(item.steps);
      q.release(shared.q_ring);
      block += block < blocks ? WARPGROUPS - blocks : -blocks;
    }
  }
};

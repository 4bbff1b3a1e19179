// How a warp's 16 finished rows leave.

// Through the warp's own rows of the query tile, to write whole lines of memory.
DEVICE void store_output(const Call& call, const Item& item, const Outputs& outputs,
                         const Softmax& softmax, u32 tile, u32 warp_row) {
  const u32 heads = call.kv_heads * GROUP, rows = item.tokens * GROUP, lane = lane_id();
  const i64 first = (i64)item.first_token * heads + item.head * GROUP;
  auto place = [&](u32 row) { return row / GROUP * heads + row % GROUP; };
  UNROLL for (int i = 0; i < (VALUE_HEAD + 15) / 16; ++i) {
    auto pair = [&](int j) {
      const float* two = outputs + 8 * i + 2 * j;
      return pack(two[0] * softmax.sum[j % 2], two[1] * softmax.sum[j % 2]);
    };
    u32 to = chunk_address(tile, Q_PANEL_BYTES, warp_row + lane % 16, 2 * i + lane / 16);
    store_matrices(to, pair(0), pair(1), pair(2), pair(3));
  }
  __syncwarp();
  uint4 chunks[4][V_PANELS];
  UNROLL for (int i = 0; i < 4; ++i) {
    u32 from = chunk_address(tile, Q_PANEL_BYTES, warp_row + 4 * i + lane / 8, lane % 8);
    UNROLL for (int panel = 0; panel < V_PANELS; ++panel) {
      chunks[i][panel] = load_16_bytes(from + panel * Q_PANEL_BYTES);
    }
  }
  UNROLL for (int i = 0; i < 4; ++i) {
    u32 row = warp_row + 4 * i + lane / 8;
    uint4* to =
        (uint4*)(call.out + first * VALUE_HEAD) + (place(row) * (VALUE_HEAD / 8) + lane % 8);
    UNROLL for (int panel = 0; panel < V_PANELS; ++panel) {
      if (row < rows && panel * 8 + lane % 8 < VALUE_HEAD / 8) to[panel * 8] = chunks[i][panel];
    }
  }
  if (call.lse && lane % 4 == 0) {
    UNROLL for (int r = 0; r < 2; ++r) {
      u32 row = warp_row + lane / 4 + 8 * r;
      if (row < rows) call.lse[first + place(row)] = softmax.top[r] * LN_2;
    }
  }
}

DEVICE void store_partial(const Call& call, const Item& item, const Outputs& outputs,
                          const Softmax& softmax, const int (&slots)[2], u32 first_row) {
  UNROLL for (int r = 0; r < 2; ++r) {
    u32 row = first_row + 8 * r;
    if (row >= item.tokens * GROUP) continue;
    i64 place = ((i64)(slots[r] + item.piece) * call.kv_heads + item.head) * GROUP + row % GROUP;
    // Adding the sum's logarithm to a huge score would lose it, so such a row keeps the two apart.
    const float top = softmax.top[r], total = softmax.sum[r];
    const float factor = is_huge(top) ? 1.f : total == 0.f ? 0.f : __fdividef(1.f, total);
    const float2 stats = is_huge(top) ? float2{top, total} : float2{top + __log2f(total), 1.f};
    if (lane_id() % 4 == 0) call.partial_stats[place] = stats;
    float2* to = (float2*)(call.partials + place * VALUE_HEAD) + lane_id() % 4;
    UNROLL for (int i = 0; i < VALUE_HEAD / 8; ++i) {
      const float* two = outputs + 4 * i + 2 * r;
      to[4 * i] = {two[0] * factor, two[1] * factor};
    }
  }
}

DEVICE int first_slot(const Call& call, const Item& item, u32 row) {
  int token = min(row / GROUP, item.tokens - 1);
  if (DENSE) return (item.first_token + token) * call.pieces;
  return merges_of(call)[item.merge + token].first_slot;
}

// The warp that claims the block's next item and tells the other warps of it.

// Narrows the item to the keys from the mask's first true to its last.
DEVICE void apply_key_mask(Item& item, const unsigned char* mask) {
  int first = item.end, last = item.begin - 1, count = 0;
  int aligned = item.begin - (int)((u64)(mask + item.begin) % 16);
  _Pragma("unroll 1") for (int at = aligned + 16 * lane_id(); at < item.end; at += 16 * 32) {
    u32 bits = 0;
    if (at >= item.begin && at + 16 <= item.end) {
      uint4 loaded = *(const uint4*)(mask + at);
      u32 words[] = {loaded.x, loaded.y, loaded.z, loaded.w};
      UNROLL for (int i = 0; i < 4; ++i) {
        u32 nonzero = (((words[i] & 0x7f7f7f7f) + 0x7f7f7f7f) | words[i]) >> 7 & 0x01010101;
        bits |= (nonzero * 0x01020408 >> 24 & 15) << 4 * i;
      }
    } else {  // a wide load would pass the mask's ends
      _Pragma("unroll 1") for (int key = max(at, item.begin); key < min(at + 16, item.end); ++key) {
        bits |= (mask[key] != 0) << key - at;
      }
    }
    if (bits) first = min(first, at + __ffs(bits) - 1), last = at + 31 - __clz(bits);
    count += __popc(bits);
  }
  item.begin = __reduce_min_sync(WHOLE_WARP, first);
  item.end = __reduce_max_sync(WHOLE_WARP, last) + 1;
  item.has_holes = __reduce_add_sync(WHOLE_WARP, count) != item.end - item.begin;
}

DEVICE void keep_visible_keys(Item& item, const Params& p) {
  item.begin = max(item.begin, item.position - p.left);
  item.end = max(min(item.end, item.position + item.tokens + p.right), item.begin);
}

// Dense items follow from their number. Later tiles come first, as they see more keys if causal.
DEVICE Item dense_item(const Params& p, int entry, int entries, int pair) {
  const Call& call = p.call;
  Item item{};
  int first = (entries - 1 - entry) / call.pieces * call.tile_tokens;
  item.source = pair / call.kv_heads, item.head = pair % call.kv_heads;
  item.first_token = item.source * call.queries + first;
  item.tokens = min(call.queries - first, call.tile_tokens);
  item.position = first + call.keys - call.queries;
  item.end = call.keys, item.piece = -1;
  keep_visible_keys(item, p);
  if (call.pieces > 1) {
    int steps = (item.end - item.begin + TILE_KEYS - 1) / TILE_KEYS;
    item.piece = entry % call.pieces;
    item.end = min(item.end, item.begin + steps * (item.piece + 1) / call.pieces * TILE_KEYS);
    item.begin += steps * item.piece / call.pieces * TILE_KEYS;
  }
  if (MASKED && item.begin < item.end) apply_key_mask(item, p.mask + item.source * p.mask_outer);
  return item;
}

DEVICE Item listed_item(const Params& p, int entry, int head) {
  const int4* fields = (const int4*)p.call.work + 2 + 2 * entry;
  int4 a = fields[0], b = fields[1];
  Item item{};
  item.first_token = a.x, item.tokens = a.y, item.position = a.z, item.begin = a.w;
  item.end = b.x, item.source = b.y, item.merge = b.z, item.piece = b.w, item.head = head;
  keep_visible_keys(item, p);
  return item;
}

DEVICE void deal_items(const Params& p, Shared& shared) {
  const Call& call = p.call;
  int entries = p.entries, section = p.section;
  if (!section) entries = call.work[0], section = call.work[2];
  u32 total = entries * call.kv_heads * call.batch, index = blockIdx.x;
  Cursor<ITEM_STAGES> cursor;
  for (int parity = 0;; parity ^= 1) {
    Item item{};  // one with no tokens ends the block
    if (index < total) {
      u32 per_section = entries * section, within = index % per_section;
      int entry = within / section, pair = index / per_section * section + within % section;
      item = DENSE ? dense_item(p, entry, entries, pair) : listed_item(p, entry, pair);
      item.start = PAGED ? item.begin / BOX_KEYS * BOX_KEYS : item.begin;
      item.steps = item.begin < item.end ? (item.end - item.start + TILE_KEYS - 1) / TILE_KEYS : 0;
    }
    cursor.wait_empty(shared.item_ring);
    if (lane_id() == 0) {
      shared.items[cursor.stage] = item;
      shared.item_ring.full[cursor.stage].arrive();
    }
    cursor.advance();
    if (index >= total) return;
    // Claiming late keeps the last items for the blocks that really are free first.
    shared.wants_item.wait(parity);
    if (total > gridDim.x && lane_id() == 0) index = atomicInc(counters[p.counters], total - 1);
    index = uniform(index) + gridDim.x;
  }
}

// Cutting a step into work items, enough of them to keep the threads even.
#pragma once

#include "params.h"
#include "softmax.h"

constexpr int MAX_PANELS = 16;  // of one item, whose queries and outputs then fit the L2 cache
constexpr int MIN_SPLIT_KEYS = 256;
constexpr int ITEMS_PER_THREAD = 4;
constexpr int64_t MIN_THREAD_COST = 1 << 19;  // multiplications; less does not repay waking one

// A sequence's rows are its queries times the heads of a group, the heads running fastest.
struct Item {
  int64_t sequence, first_row;
  int rows, first_head, heads;  // KV heads
  int first_key, key_end;
  int split, splits;
  int64_t first_split;    // its index among the items
  int64_t first_partial;  // where the results of all its splits wait, in rows

  int panels_per_head() const { return cdiv(rows, PANEL_ROWS); }
};

class Schedule {
 public:
  int threads = 1, most_panels = 0, widest = 1;
  int64_t count = 0, partial_rows = 0;

  Schedule(const Layer& layer, const Step& step, int64_t most_threads) : layer(layer), step(step) {
    double total = 0;
    each_tile([&](const Item& tile) { total += cost_of(tile); });
    threads = max(1.0, min<double>(most_threads, total / MIN_THREAD_COST));
    item_cost = threads == 1 ? INF : total / (threads * ITEMS_PER_THREAD);
    fill(nullptr);
    threads = max<int64_t>(1, min<int64_t>(threads, count));
  }

  // With no room given, it only counts.
  NOINLINE void fill(Item* items) {
    count = partial_rows = 0;
    each_tile([&](Item item) {
      // Few rows are bound by memory, so they read all the heads of a token, which lie together.
      const int panels = item.panels_per_head(), first = item.first_key,
                keys = item.key_end - first;
      const int64_t parts = max(1.0, cost_of(item) / item_cost + 0.5);
      int64_t heads = panels > 1 ? 1 : min<int64_t>(layer.kv_heads, MAX_PANELS);
      const int64_t wanted = cdiv(parts, cdiv(layer.kv_heads, heads));
      item.splits = max<int64_t>(1, min<int64_t>(wanted, keys / MIN_SPLIT_KEYS));
      heads = min(heads, cdiv(layer.kv_heads, cdiv(parts, item.splits)));
      most_panels = max<int>(most_panels, heads * panels);
      widest = max(widest, panel_width(item.rows));
      for (item.first_head = 0; item.first_head < layer.kv_heads; item.first_head += heads) {
        item.heads = min(heads, layer.kv_heads - item.first_head);
        item.first_split = count, item.first_partial = partial_rows;
        if (item.splits > 1) partial_rows += item.splits * item.heads * item.rows;
        for (item.split = 0; item.split < item.splits; item.split++, count++) {
          item.first_key = first + int64_t(keys) * item.split / item.splits;
          item.key_end = first + int64_t(keys) * (item.split + 1) / item.splits;
          if (items) items[count] = item;
        }
      }
    });
  }

 private:
  const Layer& layer;
  const Step& step;
  double item_cost;

  // Reading a key costs about as much as 8 rows' products, and writing a row as 16 keys'.
  double cost_of(const Item& tile) const {
    double keys = tile.key_end - tile.first_key + 16;
    return keys * (tile.rows + 8) * layer.kv_heads * (layer.head_size + layer.value_size);
  }

  // A sequence's last rows come first, as they see the most keys.
  template <class Visit> void each_tile(Visit visit) const {
    const int64_t group = layer.group_size(), most = MAX_PANELS * PANEL_ROWS;
    for (int64_t i = 0; i < step.sequences; i++) {
      const int64_t start = step.query_starts[i], rows = (step.query_starts[i + 1] - start) * group;
      for (int64_t row = round_up(rows, most) - most; row >= 0; row -= most) {
        Item tile = {i, row, int(min(most, rows - row))};
        tile.first_key = step.first_keys[start + row / group];
        tile.key_end = step.key_ends[start + (row + tile.rows - 1) / group];
        visit(tile);
      }
    }
  }
};

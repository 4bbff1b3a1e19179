// One thread's attention over a work item, a tile of keys at a time.
#pragma once

#include "output.h"
#include "products.h"
#include "schedule.h"

constexpr int TILE_KEYS = 96;    // where several panels share them
constexpr int STREAM_KEYS = 32;  // where they are read once, for several heads

// Hands out parts of one allocation. With none, it only measures.
struct Arena {
  char* base;
  int64_t used = 0;

  template <class T> T* take(int64_t count) {
    int64_t at = used;
    used += round_up(count * sizeof(T), 64);
    return base ? (T*)(base + at) : nullptr;
  }
};

// What all threads share.
struct Job {
  const Layer& layer;
  const Step& step;
  const Call& call;
  const Schedule& schedule;
  Item* items;
  int* finished;  // how many splits are done, at the index of the first
  Partial* partials;
  float* partial_outs;
};

class Worker {
 public:
  Worker(const Job& job, Arena& arena)
      : job(job),
        layer(job.layer),
        step(job.step),
        call(job.call),
        use_pairs(HAS_PAIRS && layer.kv_type == Type::BFLOAT16),
        q_size(round_up(use_pairs ? cdiv(layer.head_size, 2) : layer.head_size, LANES)),
        out_size(round_up(layer.value_size, LANES)),
        element_bytes(size_of(layer.kv_type)) {
    const int64_t rows = job.schedule.most_panels * job.schedule.widest;
    panels = arena.take<Panel>(job.schedule.most_panels);
    queries = arena.take<float>(rows * q_size);
    outs = arena.take<float>(rows * out_size);
    scores = arena.take<float>((TILE_KEYS + OVERRUN) * PANEL_ROWS);
    key_copies = arena.take<float>(TILE_KEYS * (q_size + LANES));
    value_copies = arena.take<float>(TILE_KEYS * (out_size + LANES));
  }

  void run(const Item& next) {
    item = next;
    width = panel_width(item.rows);
    choose_products();
    const int per_head = item.panels_per_head();
    for (int i = 0; i < item.heads * per_head; i++)
      start(i, item.first_head + i / per_head, i % per_head * PANEL_ROWS);

    const int tile_keys = per_head > 1 ? TILE_KEYS : STREAM_KEYS;
    Tile tiles[2], *tile = tiles, *following = tiles + 1;
    locate(*tile, item.first_key, tile_keys);
    while (tile->count) {
      locate(*following, tile->first + tile->count, tile_keys);
      list_rows(*following);
      for (int head = 0; head < item.heads; head++) attend(*tile, head, following->count);
      Tile* done = tile;
      tile = following, following = done;
    }
    finish();
  }

 private:
  // Where each key and value lies, for the item's first head.
  struct Tile {
    int first, count;
    const char *keys[TILE_KEYS], *values[TILE_KEYS];
  };

  const Job& job;
  const Layer& layer;
  const Step& step;
  const Call& call;
  const bool use_pairs;
  const int q_size, out_size;  // in floats or pairs, and whole vectors
  const int64_t element_bytes;
  Panel* panels;
  float *queries, *outs, *scores, *key_copies, *value_copies;

  Item item;
  int width;
  bool copies_keys, copies_values, pairs_values;
  Score score;
  Accumulate accumulate;
  const char *keys_ahead[MAX_PANELS * STREAM_KEYS], *values_ahead[MAX_PANELS * STREAM_KEYS];
  static_assert(TILE_KEYS <= MAX_PANELS * STREAM_KEYS);

  int64_t query_of(int row) const { return (item.first_row + row) / layer.group_size(); }
  int64_t token_of(int row) const { return step.query_starts[item.sequence] + query_of(row); }
  int64_t head_of(int kv_head, int row) const {
    return kv_head * layer.group_size() + (item.first_row + row) % layer.group_size();
  }
  int64_t first_position() const {
    const int64_t* starts = step.query_starts + item.sequence;
    return step.kv_lens[item.sequence] - (starts[1] - starts[0]);
  }

  // Rows are read where they lie, unless they need converting or many query rows will share a copy.
  void choose_products() {
    const bool is_wide = width >= LANES, is_plain = element_bytes > 1 && item.rows <= PANEL_ROWS;
    const bool has_whole_keys =
        layer.head_size == q_size * (use_pairs ? 2 : 1) && call.k.stride == 1;
    const bool has_whole_values = layer.value_size == out_size && call.v.stride == 1;
    pairs_values = use_pairs && is_wide;
    copies_keys = !is_plain || !has_whole_keys || (is_wide && !use_pairs && element_bytes != 4);
    copies_values = !is_plain || !has_whole_values || pairs_values || width > 8;
    const Type key = copies_keys ? Type::FLOAT32 : layer.kv_type;
    const Type value = copies_values ? Type::FLOAT32 : layer.kv_type;
    score = key == Type::FLOAT16 ? score_for<Half>(width) : score_for<float>(width);
    accumulate = value == Type::FLOAT32    ? accumulate_for<float>(width)
                 : value == Type::BFLOAT16 ? accumulate_for<BFloat16>(width)
                                           : accumulate_for<Half>(width);
    if constexpr (HAS_PAIRS) {
      if (use_pairs) score = score_for<Pair>(width);
      if (pairs_values) accumulate = accumulate_for<Pair, MAX_SUM_ROWS>(width);
    } else if (key == Type::BFLOAT16) {
      score = score_for<BFloat16>(width);
    }
  }

  void read_row(Type type, const char* from, int64_t stride, float* to) const {
    if (use_pairs) return copy_pairs(from, stride, layer.head_size, to);
    widen_row(type, from, stride, layer.head_size, to);
  }

  NOINLINE void start(int index, int kv_head, int first_row) {
    Panel& panel = panels[index];
    panel.rows = min(width, item.rows - first_row), panel.width = width;
    panel.q = queries + index * width * q_size, panel.out = outs + index * width * out_size;
    panel.scale = layer.scale * (call.key_scales ? call.key_scales[kv_head] : 1);
    panel.softcap = layer.softcap, panel.has_slopes = call.slopes, panel.has_tree = call.tree;
    memset(panel.out, 0, width * out_size * sizeof(float));
    for (int i = 0; i < width; i++) {
      const int row = first_row + min(i, panel.rows - 1);  // padding repeats the last row
      const int64_t token = token_of(row), head = head_of(kv_head, row);
      for (int lane = i; lane < max(width, LANES); lane += width) {
        panel.maxima[lane] = -INF, panel.sums[lane] = 0;
        panel.first_keys[lane] = step.first_keys[token],
        panel.key_ends[lane] = step.key_ends[token];
        panel.positions[lane] = first_position() + token - step.query_starts[item.sequence];
        panel.slopes[lane] = call.slopes ? call.slopes[head] : 0;
      }
      const int64_t offset = token * call.q.row_stride + head * call.q.head_stride;
      float* to = width < LANES ? panel.q + i * q_size : key_copies;
      read_row(layer.type, call.q.data + offset * size_of(layer.type), call.q.stride, to);
      if (width >= LANES) write_column(to, q_size, width, panel.q + i);
    }
  }

  NOINLINE void locate(Tile& tile, int first, int most) const {
    tile.first = first, tile.count = min(most, item.key_end - first);
    const Tensor k = call.k, v = call.v;
    const int64_t start = step.key_starts[item.sequence], size = layer.block_size;
    int64_t column = size ? first / size : 0, row = size ? first % size : start + first;
    for (int j = 0; j < tile.count; j++) {
      const int64_t block = size ? step.blocks[start + column] : 0;
      auto place = [&](const Tensor& x) {
        int64_t offset =
            block * x.block_stride + row * x.row_stride + item.first_head * x.head_stride;
        return x.data + offset * element_bytes;
      };
      tile.keys[j] = place(k), tile.values[j] = place(v);
      if (++row == size) row = 0, column++;
    }
  }

  // All heads' rows, in the order in which they lie in memory.
  NOINLINE void list_rows(const Tile& tile) {
    auto list = [count = tile.count, heads = item.heads, this](const Tensor& x, Rows rows,
                                                               const char** to) {
      const bool is_head_first = x.head_stride > x.row_stride && layer.block_size != 1;
      const int per_key = is_head_first ? 1 : heads, per_head = is_head_first ? count : 1;
      const int64_t apart = x.head_stride * element_bytes;
      for (int head = 0; head < heads; head++)
        for (int j = 0; j < count; j++) to[j * per_key + head * per_head] = rows[j] + head * apart;
    };
    list(call.k, tile.keys, keys_ahead);
    list(call.v, tile.values, values_ahead);
  }

  NOINLINE void attend(const Tile& tile, int head, int count_ahead) {
    const char *keys[TILE_KEYS + OVERRUN], *values[TILE_KEYS];
    take_keys(tile, head, keys);
    take_values(tile, head, values);
    const int per_head = item.panels_per_head(), first = tile.first;
    for (int i = 0; i < per_head; i++) {
      Panel& panel = panels[head * per_head + i];
      if (!panel.sees_any(first, first + tile.count)) continue;
      // Only the last panel prefetches, or the other panels would push the rows out again.
      auto share = [&](Rows rows, int64_t size) {
        const Rows own = rows + head * count_ahead;
        return Prefetch{own, i == per_head - 1 ? own + count_ahead : own,
                        int(size * element_bytes)};
      };
      Prefetch next_keys = share(keys_ahead, layer.head_size);
      Prefetch next_values = share(values_ahead, layer.value_size);
      // A pair's second value is in use even if its key is hidden.
      const int count = min<int>(tile.count, round_up(panel.key_ends[panel.rows - 1] - first, 2));
      score(panel.q, keys, count, q_size, scores, next_keys);
      const float factor = panel.make_logits(scores, first, first + count);
      if (call.tree) apply_tree(panel, i * PANEL_ROWS, first, first + count);
      panel.make_weights(scores, count, factor);
      if (pairs_values) panel.pair_weights(scores, count);
      const int terms = pairs_values ? cdiv(count, 2) : count;
      accumulate({scores, panel.corrections, values, terms, panel.rows, width, out_size, panel.out},
                 next_values);
    }
  }

  void take_keys(const Tile& tile, int head, const char** rows) const {
    const int64_t offset = head * call.k.head_stride * element_bytes;
    const int count = tile.count;
    for (int j = 0; j < count; j++) rows[j] = tile.keys[j] + offset;
    for (int j = 0; copies_keys && j < count; j++) {
      float* copy = key_copies + j * (q_size + LANES);  // a stride that spreads over the L1's sets
      read_row(layer.kv_type, rows[j], call.k.stride, copy);
      rows[j] = (const char*)copy;
    }
    for (int j = 0; j < OVERRUN; j++) rows[count + j] = rows[count - 1];
  }

  void take_values(const Tile& tile, int head, const char** rows) const {
    const int64_t offset = head * call.v.head_stride * element_bytes;
    const int count = tile.count, each = pairs_values ? 2 : 1;
    for (int j = 0; j < count; j++) rows[j] = tile.values[j] + offset;
    for (int j = 0, i = 0; copies_values && j < count; j += each, i++) {
      float* copy = value_copies + i * (out_size + LANES);
      if (pairs_values)
        interleave_rows(rows[j], rows[min(j + 1, count - 1)], call.v.stride, layer.value_size,
                        copy);
      else
        widen_row(layer.kv_type, rows[j], call.v.stride, layer.value_size, copy);
      rows[i] = (const char*)copy;
    }
  }

  NOINLINE void apply_tree(const Panel& panel, int first_row, int first, int end) const {
    const int64_t own = first_position();
    for (int i = 0; end > own && i < panel.rows; i++) {
      const bool* seen = call.tree + token_of(first_row + i) * call.tree_row_stride;
      for (int64_t key = max<int64_t>(first, own); key < end; key++)
        if (!seen[(key - own) * call.tree_stride]) scores[(key - first) * width + i] = -INF;
    }
  }

  // The last split to finish merges them all, in their order, so that every run sums alike.
  NOINLINE void finish() const {
    const int rows = item.heads * item.rows, per_head = item.panels_per_head();
    auto write = [&](int i, const Partial& result) {
      const int row = i % item.rows;
      write_row(layer, call, token_of(row), head_of(item.first_head + i / item.rows, row), result);
    };
    for (int i = 0; i < rows; i++) {
      const Panel& panel = panels[i / item.rows * per_head + i % item.rows / PANEL_ROWS];
      const int row = i % item.rows % PANEL_ROWS;
      Partial result = {panel.maxima[row], panel.sum_of(row), panel.out + row * out_size};
      if (item.splits == 1) {
        write(i, result);
      } else {
        const int64_t at = item.first_partial + item.split * rows + i;
        result.out =
            (float*)memcpy(job.partial_outs + at * out_size, result.out, out_size * sizeof(float));
        job.partials[at] = result;
      }
    }
    int* finished = job.finished + item.first_split;
    if (item.splits == 1 || __atomic_add_fetch(finished, 1, __ATOMIC_ACQ_REL) < item.splits) return;
    for (int i = 0; i < rows; i++) {
      Partial* parts = job.partials + item.first_partial + i;
      for (int split = 1; split < item.splits; split++)
        merge(parts[0], parts[split * rows], out_size);
      write(i, parts[0]);
    }
  }
};

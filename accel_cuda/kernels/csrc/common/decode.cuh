// The decode kernel, for steps of few query rows a sequence. It is bound by memory, so it is built
// to start and end quickly: each warp loads its own keys, and the CTAs find their work and combine
// their partials themselves.
//
// A `Loader` fills a warp's two tiles. `start` is called for K and for V in turn, and `wait`
// in the same order. `hide_unseen_values` is called where a V tile may hold keys that no row sees.
#pragma once

#include "common/warp_attention.cuh"

// Loads with `cp.async`, which leaves zeros for the keys that no row sees.
template <class T>
struct GatherLoader {
  template <class P>
  DEVICE GatherLoader(const P&, void*) {}

  // Unless `is_wanted`, it loads nothing.
  template <bool VALUES, class P>
  DEVICE void start(const P& p, const KvIterator<T>& at, u32 tile, bool is_wanted) {
    const PagedCache& cache = VALUES ? p.v_cache : p.k_cache;
    __syncwarp();
    if (is_wanted) {
      gather_rows<T, T::WARP_KEYS, (VALUES ? T::V_BYTES : T::K_BYTES) / 2, true>(
          tile, T::PANEL_BYTES, cache, lane_source(cache, kv_head_of<T>(p)), at.key, at.blocks[0]);
    }
    cp_async_commit();
  }

  template <bool VALUES>
  DEVICE void wait(int) {
    cp_async_wait<1>();
    __syncwarp();
  }

  DEVICE void hide_unseen_values(const KvIterator<T>&, u32) {}
};

// Shared memory has a K and a V tile for each warp, then a partial for each warp, then this.
template <class T>
struct DecodeControl {
  StreamKRange range;
  uint4 for_loader[T::DECODE_WARPS];
};

template <class T, class Loader, class P>
DEVICE void run_decode_kernel(const P& p) {
  static_assert(sizeof(PartialRow<T>) == T::PARTIAL_ROW_BYTES, "decode.py sizes it");
  static_assert(sizeof(DecodeControl<T>) <= T::CONTROL_BYTES, "decode.py sizes it");
  constexpr int WARP_BYTES = (T::K_PANELS + T::V_PANELS) * T::PANEL_BYTES;
  extern __shared__ __align__(1024) char memory[];
  const int warp = warp_uniform(threadIdx.x / 32);
  const u32 k_tile = smem_address(memory) + warp * WARP_BYTES;
  const u32 v_tile = k_tile + T::K_PANELS * T::PANEL_BYTES;
  auto* partials = (PartialRow<T>*)(memory + num_warps() * WARP_BYTES);
  auto& control = *(DecodeControl<T>*)(partials + num_warps() * T::PARTIAL_ROWS);
  Loader loader(p, control.for_loader + warp);
  if (warp == 0) prefetch_work_list(p);
  if (warp == num_warps() - 1) prefetch_block_table(p);
  pdl_launch_dependents();
  if (!p.list_is_published) pdl_wait();
  const int range_tiles = header_of(p).range_tiles;
  const int first_token = header_of(p).first_token, end_token = header_of(p).end_token;
  if constexpr (!T::ROW_TILES) {
    if (!p.combines && !range_tiles) return leave_idle_launch(p.is_bypassed);
  }
  find_range(p, range_tiles, control.range);
  const int end = range_tiles ? control.range.end : 0;
  KvIterator<T> next;
  next.index = control.range.sequence - 1, next.kv_tile = range_tiles ? control.range.begin : 0;
  if (next.kv_tile < end) next.find_sequence(p, end), next.find_blocks(p);
  // Beside the tile kernel, this one starts only when all that came before both has ended.
  const bool is_beside = T::QUANTIZED && !T::ROW_TILES && header_of(p).tile_ctas;
  if (!is_beside) pdl_wait();
  WarpAttention<T> attention;
  const bool has_work = next.kv_tile < end;
  if (has_work) {
    loader.template start<false>(p, next, k_tile, true);
    loader.template start<true>(p, next, v_tile, true);
    attention.load_scales(p);
    attention.load_q(p, next);
  }
  clear_padding<T>(p, first_token, end_token);
  auto combine_tiles = [&] {  // of the tile kernel, if it took this step or a part of it
    if (is_beside) pdl_wait();
    if (!T::ROW_TILES && (is_beside || !range_tiles)) combine_splits<T>(p);
  };
  if (!has_work) return combine_tiles();
  PartialRow<T>* own = partials + warp * T::PARTIAL_ROWS;
  attention.begin_sequence(own);
  NO_UNROLL for (int phase = 0;; phase ^= 1) {
    const KvIterator<T> at = next;
    next.advance(p, end);
    const bool has_next = next.kv_tile < end;
    loader.template wait<false>(phase);
    attention.compute_qk(k_tile, own);
    loader.template start<false>(p, next, k_tile, has_next);
    loader.template wait<true>(phase);
    if (at.key < at.sequence.kv_len) {
      if (attention.compute_logits(p, at)) loader.hide_unseen_values(at, v_tile);
      attention.update_softmax();
      attention.accumulate_pv(v_tile);
    }
    loader.template start<true>(p, next, v_tile, has_next);
    if (next.kv_tile < min(end, at.end_kv_tile)) continue;
    attention.template store<0>(own, at.rows(p));
    // The combine hides the wait for the next Q, if the registers can hold it meanwhile.
    constexpr bool Q_IS_EARLY = !T::STASHED_STEPS || T::PARTIAL_ROWS == T::DECODE_ROWS;
    if (Q_IS_EARLY && has_next) attention.load_q(p, next);
    combine_sequence(p, partials, at, range_tiles, (PartialRow<T>*)p.cta_partials,
                     p.arrivals,
                     [&] { attention.template store<T::PARTIAL_ROWS>(own, at.rows(p)); });
    if (!has_next) break;
    if (!Q_IS_EARLY) attention.load_q(p, next);
    attention.begin_sequence(own);
  }
  if (is_beside) combine_tiles();
}

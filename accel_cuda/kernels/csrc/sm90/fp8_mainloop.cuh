// The consumers of a dense call in 8 bits: Q K^T in int8, and P V in fp8. quantize.cuh has
// prepared the keys and values.
#pragma once

#include "sm90/fp8_softmax.cuh"
#include "sm90/mainloop.cuh"
#include "sm90/output_total.cuh"

template <class T>
struct Fp8Consumer : Consumer<T> {
  using Base = Consumer<T>;
  using Base::p, Base::shared, Base::q, Base::k, Base::v;
  using Softmax = Fp8Softmax<T>;
  using Output = typename Base::Output;
  static constexpr int QK_STEPS = QueryPart<T>::STEPS;

  struct Queries {
    u32 fragments[4 * QK_STEPS];
    float scale[2];  // from a product with a key of scale 1 to a logit in base 2
  };

  DEVICE void issue_qk(int (&products)[Softmax::SCORES], const Queries& queries) {
    const u32 keys = smem_address(shared.k[k.stage]);
    wgmma_int8_rs<false>(products, queries.fragments, smem_descriptor(keys, 0));
    UNROLL for (int i = 1; i < QK_STEPS; ++i) {
      wgmma_int8_rs<true>(products, queries.fragments + 4 * i, smem_descriptor(keys, 32 * i));
    }
  }

  DEVICE void issue_pv(Output& out, const typename Softmax::Probabilities& probs) {
    const u32 values = smem_address(shared.v[v.stage]);
    UNROLL for (int i = 0; i < Softmax::STRIPS; ++i) {
      wgmma_fp8_rs<true>(out, probs + 4 * i, narrow_smem_descriptor(values, 32 * i));
    }
  }

  // Takes KV tiles `begin` to `end` of the job, into a new output. Each iteration issues this KV
  // tile's Q K^T together with the previous tile's P V.
  DEVICE void accumulate(Output& out, Softmax& softmax, const Queries& queries, const Job& job,
                         int begin, int end) {
    const float* key_scales = p.quantized.key_scales + head_of(job) * p.quantized.kv_tiles;
    int products[Softmax::SCORES], key = job.first_key + begin * T::TILE_KEYS;
    typename Softmax::Scores scores;
    typename Softmax::Probabilities probs;
    float key_scale = key_scales[(u32)key / T::TILE_KEYS];
    auto end_qk = [&] {
      fence_operand(products);
      k.release(shared.k_pipeline);
      UNROLL for (int r = 0; r < 2; ++r) softmax.scale[r] = queries.scale[r] * key_scale;
      UNROLL for (int i = 0; i < Softmax::SCORES; ++i) scores[i] = products[i];
    };
    auto end_pv = [&] { fence_operand(out), v.release(shared.v_pipeline); };
    k.wait_full(shared.k_pipeline);
    wgmma_fence();
    issue_qk(products, queries);
    wgmma_commit();
    wgmma_wait();
    end_qk();
    softmax.template update<true>(scores, probs, out, p, job, key);
    UNROLL for (float& x : out) x = 0.f;
    if (begin + 1 < end) k.wait_full(shared.k_pipeline);
    v.wait_full(shared.v_pipeline);
    NO_UNROLL for (int kv_tile = begin + 1; kv_tile < end; ++kv_tile) {
      fence_operand(out);
      wgmma_fence();
      issue_qk(products, queries);
      issue_pv(out, probs);
      wgmma_commit();
      key += T::TILE_KEYS, key_scale = key_scales[(u32)key / T::TILE_KEYS];
      if (kv_tile + 1 < end) k.wait_next_full(shared.k_pipeline);  // while the products run
      v.wait_next_full(shared.v_pipeline);
      wgmma_wait();
      end_qk(), end_pv();
      const bool is_unmasked = softmax.is_unmasked(key, T::TILE_KEYS);
      if (__builtin_expect(!softmax.try_fast_update(scores, probs, is_unmasked), 0)) {
        softmax.template update<false>(scores, probs, out, p, job, key);
      }
    }
    fence_operand(out);
    wgmma_fence();
    issue_pv(out, probs);
    wgmma_commit();
    wgmma_wait();
    end_pv();
  }

  DEVICE int head_of(const Job& job) const { return job.kv_offset * p.kv_heads + job.kv_head; }

  DEVICE void attend(const Job& job, int slice, int, bool, bool) {
    const u32 warp_row = slice * 64 + this->warp * 16;
    const HeadStatistics& statistics = p.quantized.statistics[head_of(job)];
    const OutputTotal<T> total{spare_memory(shared), 4u * this->warpgroup + this->warp};
    Softmax softmax(p, warp_row);
    softmax.find_keys(p, job, warp_row);
    Queries queries;
    float offset[2] = {};  // that the scores lost with the keys' mean
    UNROLL for (int r = 0; r < 2; ++r) {
      QueryPart<T> part(smem_address(shared.q[q.stage]), softmax.row + 8 * r);
      UNROLL for (int i = 0; i < part.SIZE; ++i) {
        offset[r] += part.x[i] * statistics.key_mean[part.column(i)];
        part.x[i] *= statistics.key_spread[part.column(i)];
      }
      queries.scale[r] = part.to_int8(queries.fragments + r) * p.scale;
    }
    q.release(shared.q_pipeline);
    Output out = {};
    if (job.kv_tiles) {
      // The warpgroups move their outputs at different times, so that the tensor cores stay busy.
      int begin = 0, end = total.KV_TILES - slice * (total.KV_TILES / 3);
      if (job.kv_tiles <= total.KV_TILES) end = job.kv_tiles;
      const bool resumes = job.resumes >= 0;
      if (resumes) {
        SavedState<T>::load(p, job.resumes, warp_row, out, softmax);
        total.store(out, softmax);
      }
      NO_UNROLL for (;; begin = end, end = min(end + total.KV_TILES, job.kv_tiles)) {
        accumulate(out, softmax, queries, job, begin, end);
        if (begin || resumes) total.add_to(out, softmax);
        if (end == job.kv_tiles) break;
        total.store(out, softmax);
      }
    }
    if (job.kv_tiles && job.suspends < 0) {
      const float value_scale = statistics.value_scale;
      const float sums[] = {row_reduce_sum(softmax.row_sum[0]), row_reduce_sum(softmax.row_sum[1])};
      UNROLL for (int i = 0; i < T::OUT_REGISTERS; ++i) {
        const u32 column = (u32)lane_id() % 4 * 2 + column_of(i);
        const float residue = statistics.value_residue[column] * (RESIDUE_STEP * value_scale);
        out[i] = out[i] * value_scale + sums[row_of(i)] * (statistics.value_mean[column] + residue);
      }
      UNROLL for (int r = 0; r < 2; ++r) softmax.row_max[r] += row_reduce_sum(offset[r]) * p.scale;
    }
    int first_partial[2];
    this->finish(softmax, job, first_partial);
    __syncwarp();  // the output leaves through the total's place
    this->store(job, out, softmax, first_partial, total.warp_rows(), warp_row);
    __syncwarp();
  }
};

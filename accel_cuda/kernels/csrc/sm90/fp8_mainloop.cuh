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

  DEVICE void issue_qk(int (&products)[Softmax::SCORES], const QuantizedQueries<T>& queries) {
    const u32 keys = smem_address(shared.k[k.stage]);
    wgmma_int8_rs<false>(products, queries.fragments, smem_descriptor(keys, 0));
    UNROLL for (int i = 1; i < queries.STEPS; ++i) {
      wgmma_int8_rs<true>(products, queries.fragments + 4 * i, smem_descriptor(keys, 32 * i));
    }
    wgmma_commit();
  }

  DEVICE void issue_pv(Output& out, const typename Softmax::Probabilities& probs) {
    const u32 values = smem_address(shared.v[v.stage]);
    UNROLL for (int i = 0; i < Softmax::STRIPS; ++i) {
      wgmma_fp8_rs<true>(out, probs + 4 * i, narrow_smem_descriptor(values, 32 * i));
    }
    wgmma_commit();
  }

  // Takes KV tiles `begin` to `end` of the job, into a new output. Each iteration issues
  // this KV tile's Q K^T together with the previous tile's P V.
  DEVICE void accumulate(Output& out, Softmax& softmax, const QuantizedQueries<T>& queries,
                         const Job& job, int begin, int end, bool takes_turns) {
    const float* key_scales = p.quantized.key_scales + head_of(job) * p.quantized.kv_tiles;
    int products[Softmax::SCORES], key = job.first_key + begin * T::TILE_KEYS;
    typename Softmax::Scores scores;
    typename Softmax::Probabilities probs;
    float key_scale = key_scales[(u32)key / T::TILE_KEYS];
    auto scan = [&] {
      fence_operand(products);
      k.release(shared.k_pipeline);
      UNROLL for (int r = 0; r < 2; ++r) softmax.scale[r] = queries.scale[r] * key_scale;
      softmax.scan(scores, products, p, job, key);
    };
    k.wait_full(shared.k_pipeline);
    wgmma_fence();
    issue_qk(products, queries);
    wgmma_wait();
    scan();
    softmax.restart();
    softmax.template update<true>(scores, probs, out);
    UNROLL for (float& x : out) x = 0.f;
    NO_UNROLL for (int kv_tile = begin + 1; kv_tile < end; ++kv_tile) {
      key += T::TILE_KEYS, key_scale = key_scales[(u32)key / T::TILE_KEYS];
      k.wait_full(shared.k_pipeline);
      v.wait_full(shared.v_pipeline);
      if (takes_turns) this->take_turn();
      fence_operand(out);
      wgmma_fence();
      issue_qk(products, queries);
      issue_pv(out, probs);
      if (takes_turns) this->pass_turn();
      wgmma_wait_but_last();
      scan();
      wgmma_wait();
      fence_operand(out);
      v.release(shared.v_pipeline);
      softmax.template update<false>(scores, probs, out);
    }
    v.wait_full(shared.v_pipeline);
    fence_operand(out);
    wgmma_fence();
    issue_pv(out, probs);
    wgmma_wait();
    fence_operand(out);
    v.release(shared.v_pipeline);
  }

  DEVICE int head_of(const Job& job) const { return job.kv_offset * p.kv_heads + job.kv_head; }

  DEVICE void attend(const Job& job, int slice, bool takes_turns) {
    const u32 warp_row = slice * 64 + this->warp * 16;
    const HeadStatistics& statistics = p.quantized.statistics[head_of(job)];
    const OutputTotal<T> total{spare_memory(shared), 4u * this->warpgroup + this->warp};
    Softmax softmax(p, job, warp_row);
    QuantizedQueries<T> queries;
    float offset[2] = {};  // that the scores lost with the keys' mean
    UNROLL for (int r = 0; r < 2; ++r) {
      queries.load(smem_address(shared.q[q.stage]), softmax.row, r, [&](float4& x, u32 column) {
        const float4 mean = *(const float4*)(statistics.key_mean + column);
        const float4 spread = *(const float4*)(statistics.key_spread + column);
        offset[r] += x.x * mean.x + x.y * mean.y + x.z * mean.z + x.w * mean.w;
        x = {x.x * spread.x, x.y * spread.y, x.z * spread.z, x.w * spread.w};
      });
      queries.scale[r] *= p.scale;
    }
    q.release(shared.q_pipeline);
    Output out = {};
    if (job.kv_tiles) {
      NO_UNROLL for (int begin = 0;; begin += total.KV_TILES) {
        const int end = min(begin + total.KV_TILES, job.kv_tiles);
        accumulate(out, softmax, queries, job, begin, end, takes_turns);
        if (begin) total.add_to(out, softmax);
        if (end == job.kv_tiles) break;
        total.store(out, softmax);
      }
      const float value_scale = statistics.value_scale;
      UNROLL for (float& x : out) x *= value_scale;
      UNROLL for (int r = 0; r < 2; ++r) softmax.row_max[r] += row_reduce_sum(offset[r]) * p.scale;
    }
    int first_partial[2];
    this->finish(softmax, job, first_partial);
    __syncwarp();  // the output leaves through the total's place
    this->store(job, out, softmax, first_partial, total.warp_rows() - warp_row * 128, warp_row);
    __syncwarp();
  }
};

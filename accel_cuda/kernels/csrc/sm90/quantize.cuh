// Prepares a dense call's keys and values for 8-bit products, in two kernels with one grid: parts
// of the KV tiles, by batch times KV heads.
//
// A key's channels lose their mean and are divided by their spread, which the queries take on. So
// int8 serves outlier channels too. Each KV tile then has its own scale. Values lose their mean and
// become fp8 with a scale for each head. Their tiles are transposed, which no 8-bit WGMMA does.
#pragma once

#include "common/eight_bits.cuh"
#include "sm90/bytes.cuh"
#include "sm90/params.cuh"
#include "sm90/traits.cuh"

constexpr int CHANNELS = 128;  // a narrower head is padded with zeros
constexpr int QUANTIZE_THREADS = 256, QUANTIZE_WARPS = QUANTIZE_THREADS / 32;

// Eight channels of one key or value. What lies outside the tensor is zero.
template <class T>
struct Octet {
  uint4 bits = {};

  DEVICE Octet() {}
  DEVICE Octet(const QuantizeParams& p, const PagedCache& rows, int size, int key, int octet) {
    const char* head = rows.data + blockIdx.x / p.kv_heads * rows.block_bytes +
                       blockIdx.x % p.kv_heads * rows.head_bytes;
    const uint4* row = (const uint4*)(head + key * rows.token_bytes);
    if (key < p.keys && 8 * octet < size) bits = row[octet];
  }
  DEVICE float operator[](int i) const {
    const u32 words[] = {bits.x, bits.y, bits.z, bits.w};
    return to_float<T>(words[i / 2] >> i % 2 * 16);
  }
};

// Combines a value of each warp. Two calls in a row need different buffers.
DEVICE float largest_in_cta(Magnitude largest, float (&buffer)[QUANTIZE_WARPS]) {
  largest.reduce<32>();
  if (lane_id() == 0) buffer[threadIdx.x / 32] = largest.value;
  __syncthreads();
  UNROLL for (float x : buffer) largest.add(x);
  return largest.value;
}

// Any mean and spread give the right result, so every fourth key is sample enough.
template <class T>
DEVICE void measure_part(const QuantizeParams& p) {
  __shared__ float moments[16][3][CHANNELS], buffer[QUANTIZE_WARPS];
  const int row = threadIdx.x / 16, octet = threadIdx.x % 16;
  float sums[3][8] = {};
  Magnitude largest;
  for (int key = blockIdx.y * 64 + 4 * row; key < p.keys; key += gridDim.y * 64) {
    const Octet<T> sample(p, p.k, T::HEAD_SIZE, key, octet);
    Octet<T> values[4];
    UNROLL for (int j = 0; j < 4; ++j) values[j] = {p, p.v, T::VALUE_HEAD_SIZE, key + j, octet};
    UNROLL for (int i = 0; i < 8; ++i) {
      sums[0][i] += sample[i], sums[1][i] += sample[i] * sample[i], sums[2][i] += values[0][i];
      UNROLL for (const Octet<T>& value : values) largest.add(value[i]);
    }
  }
  UNROLL for (int i = 0; i < 24; ++i) moments[row][i / 8][8 * octet + i % 8] = sums[i / 8][i % 8];
  PartStatistics& part = p.parts[blockIdx.x * gridDim.y + blockIdx.y];
  const float value = largest_in_cta(largest, buffer);
  UNROLL for (int kind = 0; kind < 3 && threadIdx.x < CHANNELS; ++kind) {
    float total = 0.f;
    UNROLL for (int i = 0; i < 16; ++i) total += moments[i][kind][threadIdx.x];
    part.sums[kind][threadIdx.x] = total;
  }
  if (threadIdx.x == 0) part.largest_value = value;
  int* residue = p.statistics[blockIdx.x].value_residue;
  if (blockIdx.y == 0 && threadIdx.x < CHANNELS) residue[threadIdx.x] = 0;
}

// Every CTA of a head finds the same result.
DEVICE void combine_parts(const QuantizeParams& p, HeadStatistics& head) {
  __shared__ float buffers[2][QUANTIZE_WARPS];
  const PartStatistics* parts = p.parts + blockIdx.x * gridDim.y;
  const u32 channel = threadIdx.x % CHANNELS;
  float means[3] = {};
  Magnitude value, variance;
  _Pragma("unroll 8") for (int i = 0; i < gridDim.y; ++i) {
    UNROLL for (int kind = 0; kind < 3; ++kind) means[kind] += parts[i].sums[kind][channel];
    value.add(parts[i].largest_value);
  }
  UNROLL for (float& mean : means) mean /= (p.keys + 3) / 4;
  const float own = fmaxf(means[1] - means[0] * means[0], 0.f);
  variance.add(own), value.add(value.value + fabsf(means[2]));
  // A channel that is flat in the sample may not be so in every key, so spreads have a floor.
  const float floor = largest_in_cta(variance, buffers[0]) / 1024;
  const float largest_value = largest_in_cta(value, buffers[1]);
  if (threadIdx.x < CHANNELS) {
    head.key_mean[channel] = means[0], head.key_spread[channel] = sqrtf(own + floor);
    head.value_mean[channel] = means[2];
  }
  if (threadIdx.x == 0) head.value_scale = largest_value / FP8_MAX;
  __syncthreads();
}

template <class T>
DEVICE void quantize_part(const QuantizeParams& p) {
  __shared__ HeadStatistics head;
  __shared__ float buffers[2][QUANTIZE_WARPS];
  combine_parts(p, head);
  if (blockIdx.y == 0 && threadIdx.x < (sizeof(head) - sizeof(head.value_residue)) / 16) {
    ((uint4*)(p.statistics + blockIdx.x))[threadIdx.x] = ((const uint4*)&head)[threadIdx.x];
  }
  const int high = threadIdx.x / 16, low = threadIdx.x % 16;
  const float value_factor = 1.f / head.value_scale;
  float mean[8], factor[8], residue[8] = {};
  UNROLL for (int i = 0; i < 8; ++i) {
    mean[i] = head.key_mean[8 * low + i], factor[i] = 1.f / head.key_spread[8 * low + i];
  }
  for (int kv_tile = blockIdx.y, turn = 0; kv_tile < p.kv_tiles; kv_tile += gridDim.y, turn ^= 1) {
    // A thread has the four values whose probabilities share a register: see `Fp8Softmax`.
    const int key = 64 * kv_tile + high, value_key = 64 * kv_tile + low / 4 * 16 + low % 4 * 2;
    Octet<T> keys[4], values[4];
    UNROLL for (int j = 0; j < 4; ++j) {
      keys[j] = {p, p.k, T::HEAD_SIZE, key + 16 * j, low};
      values[j] = {p, p.v, T::VALUE_HEAD_SIZE, value_key + j / 2 * 8 + j % 2, high};
    }
    const i64 tile = (i64)blockIdx.x * p.kv_tiles + kv_tile, first = tile * 64 * CHANNELS;
    UNROLL for (int i = 0; i < 8; ++i) {
      float x[4];
      UNROLL for (int j = 0; j < 4; ++j) {
        const bool exists = value_key + j / 2 * 8 + j % 2 < p.keys;
        x[j] = exists ? (values[j][i] - head.value_mean[8 * high + i]) * value_factor : 0.f;
      }
      const u32 bytes = pack_fp8(x[0], x[1], x[2], x[3]);
      ((u32*)(p.values + first))[(8 * high + i) * 16 + low] = bytes;
      const u32 pairs[] = {widen<T, 0, 1>(bytes), widen<T, 2, 3>(bytes)};
      UNROLL for (int j = 0; j < 4; ++j) {
        residue[i] += x[j] - to_float<Half>(pairs[j / 2] >> j % 2 * 16);
      }
    }
    auto smooth = [&](int j, int i) {
      return key + 16 * j < p.keys ? (keys[j][i] - mean[i]) * factor[i] : 0.f;
    };
    Magnitude largest;
    UNROLL for (int i = 0; i < 32; ++i) largest.add(smooth(i / 8, i % 8));
    const float scale = largest_in_cta(largest, buffers[turn]) / INT8_MAX_VALUE;
    const float inverse = 1.f / scale;
    if (threadIdx.x == 0) p.key_scales[tile] = scale;
    UNROLL for (int j = 0; j < 4; ++j) {
      auto x = [&](int i) { return smooth(j, i) * inverse; };
      ((uint2*)(p.int8_keys + first))[QUANTIZE_THREADS * j + threadIdx.x] = {
          pack_int8(x(0), x(1), x(2), x(3)), pack_int8(x(4), x(5), x(6), x(7))};
    }
  }
  UNROLL for (int i = 0; i < 8; ++i) {
    const u32 half_warp = 0xffffu << (threadIdx.x & 16);
    const int own = __float2int_rn(residue[i] / p.keys / RESIDUE_STEP);
    const int steps = __reduce_add_sync(half_warp, own);
    if (!low) atomicAdd(p.statistics[blockIdx.x].value_residue + 8 * high + i, steps);
  }
}

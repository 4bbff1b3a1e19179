// The parameters of Hopper's tile kernel: `TileParams`, from sm90/params.py.
#pragma once

#include "common/params.cuh"
#include "sm90/tma.cuh"

constexpr float RESIDUE_STEP = 0x1p-24f;  // what 1 stands for in `value_residue`

// Of one KV head of a dense call in 8 bits: see quantize.cuh.
struct alignas(16) HeadStatistics {
  float key_mean[128], key_spread[128], value_mean[128], value_scale;
  // The mean that rounding took from the fp8 values. As an integer, it sums alike in any order.
  alignas(16) int value_residue[128];
};

// Of a part of its tokens. Each channel has the sums of its keys, their squares and its values.
struct alignas(16) PartStatistics {
  float sums[3][128], largest_value;
};

#include "generated/sm90_params.cuh"

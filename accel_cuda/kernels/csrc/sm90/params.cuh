// The parameters of Hopper's tile kernel: `TileParams`, from sm90/params.py.
#pragma once

#include "common/params.cuh"
#include "sm90/tma.cuh"

// Of one KV head of a dense call in 8 bits: see quantize.cuh.
struct alignas(16) HeadStatistics {
  float key_mean[128], key_spread[128], value_scale;
};

// Of a part of its keys: each channel's sum, and then each one's sum of squares.
struct alignas(16) PartStatistics {
  float key_moments[256], largest_value;
};

#include "generated/sm90_params.cuh"

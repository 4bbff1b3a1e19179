// The parameters of Hopper's tile kernel: `TileParams`, from sm90/params.py.
#pragma once

#include "common/params.cuh"
#include "sm90/tma.cuh"
#include "generated/sm90_params.cuh"

// The parameters that all attention kernels take: `Problem` and `Params`, from params.py.
#pragma once

#include "common/ptx.cuh"
#include "generated/params.cuh"

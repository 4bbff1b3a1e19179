// The page lookup: where a sequence's key lies in a paged cache.
#pragma once

#include "common/params.cuh"

template <class T>
DEVICE int block_of(const Problem& p, int kv_offset, int key) {
  return p.block_table[kv_offset + (u32)key / T::BLOCK_SIZE];
}

template <class T>
DEVICE u32 offset_in_block(int key) {
  return (u32)key % T::BLOCK_SIZE;
}

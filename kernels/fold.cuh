// Sums in a fixed order. Twin: fold.py, which states it.
#pragma once
#include "common.cuh"

constexpr int SLOTS = 4 * THREADS;

// The fixed tree over `count` values that lie `stride` apart, which it overwrites.
__device__ inline float fold_in_place(float* values, i64 count, i64 stride) {
  for (i64 gap = 1; gap < count; gap *= 2)
    for (i64 first = 0; first + gap < count; first += 2 * gap) values[first * stride] += values[(first + gap) * stride];
  return values[0];
}

// Combines one value from each thread of the block by the fixed tree. Every thread gets the result.
template <typename Combine>
__device__ inline float across_block(float value, Combine combine) {
  __shared__ float warps[THREADS / 32];
  for (int gap = 1; gap < 32; gap *= 2) value = combine(value, __shfl_xor_sync(WARP, value, gap));
  __syncthreads();
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  return combine(combine(combine(warps[0], warps[1]), combine(warps[2], warps[3])),
                 combine(combine(warps[4], warps[5]), combine(warps[6], warps[7])));
}

// The fixed tree over the block's slots, of which each thread holds four neighbours.
__device__ inline float add_slots(const float (&slots)[4]) {
  return across_block((slots[0] + slots[1]) + (slots[2] + slots[3]), [](float a, float b) { return a + b; });
}

// A row's sum of term(j), by the whole block.
template <typename Term>
__device__ inline float row_sum(i64 length, Term term) {
  float slots[4] = {};
  for (i64 first = 4 * threadIdx.x; first < length; first += SLOTS)
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (first + i < length) slots[i] += term(first + i);
  return add_slots(slots);
}

// The fixed tree. Twin: tree_reduce.py.
#pragma once
#include "common.cuh"

// The fixed tree over `count` values that lie `stride` apart, which it overwrites.
__device__ inline float reduce_in_place(float* values, int count, int stride) {
  for (int gap = 1; gap < count; gap *= 2)
    for (int first = 0; first + gap < count; first += 2 * gap) values[first * stride] += values[(first + gap) * stride];
  return values[0];
}

// The full tree over N leaves. With -0, which adds nothing, for absent ones, it is the fixed tree.
template <int N, typename Leaf>
__device__ inline float full_tree(Leaf leaf, int first = 0) {
  if constexpr (N == 1) {
    return leaf(first);
  } else {
    return full_tree<N / 2>(leaf, first) + full_tree<N / 2>(leaf, first + N / 2);
  }
}

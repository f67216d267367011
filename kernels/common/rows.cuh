// Reduce a row, by a warp (for up to SLOTS elements) or by a whole block. Twin: rows.py.
#pragma once
#include "tree_reduce.cuh"

constexpr int SLOTS = 4 * THREADS;

__device__ inline int ordered(int bits) { return bits ^ (bits >> 31 & 0x7fffffff); }

template <int CROWD>
struct Row {
  __device__ static i64 index() { return i64(blockIdx.x) * (THREADS / CROWD) + threadIdx.x / CROWD; }
  __device__ static int member() { return threadIdx.x % CROWD; }

  // Combines a value from each member by the fixed tree. All get the result.
  template <typename T, typename Combine>
  __device__ static T across(T value, Combine combine) {
#pragma unroll
    for (int gap = 1; gap < 32; gap *= 2) value = combine(value, __shfl_xor_sync(WARP, value, gap));
    if constexpr (CROWD > 32) {
      __shared__ T warps[THREADS / 32];
      __syncthreads();
      if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
      __syncthreads();
      value = combine(combine(combine(warps[0], warps[1]), combine(warps[2], warps[3])),
                      combine(combine(warps[4], warps[5]), combine(warps[6], warps[7])));
    }
    return value;
  }

  __device__ static float add(const Quad& slots) {
    return across(full_tree<4>([&](int i) { return slots.at[i]; }), [](float a, float b) { return a + b; });
  }

  // terms(j, turn) gives the four terms from j on. With TURNS known, the loop over them is unrolled.
  template <int TURNS = 0, typename Terms>
  __device__ static float sum(i64 length, Terms terms) {
    Quad slots = {};
    auto take = [&](i64 turn) {
      i64 j = 4 * (turn * CROWD + member());
      if (j >= length) return;
      Quad quad = terms(j, turn);
#pragma unroll
      for (int i = 0; i < 4; i++) slots.at[i] += j + i < length ? quad.at[i] : 0.0f;
    };
    if constexpr (CROWD == 32) {
      constexpr int MOST = TURNS ? TURNS : SLOTS / 128;
      float sums[MOST] = {};
#pragma unroll
      for (int turn = 0; turn < MOST; turn++)
        if (128 * turn < length) slots = {}, take(turn), sums[turn] = add(slots);
      return full_tree<MOST>([&](int i) { return sums[i]; });
    } else if constexpr (TURNS > 0) {
#pragma unroll
      for (int turn = 0; turn < TURNS; turn++) take(turn);
    } else {
#pragma unroll 4
      for (i64 turn = 0; turn * SLOTS < length; turn++) take(turn);
    }
    return add(slots);
  }

  template <bool LARGEST>
  __device__ static float extreme(const float* x, i64 length) {
    auto better = [](int a, int b) { return LARGEST ? max(a, b) : min(a, b); };
    int best = ordered(__float_as_int(x[0]));
#pragma unroll 4
    for (i64 j = member(); j < length; j += CROWD) best = better(best, ordered(__float_as_int(x[j])));
    return __int_as_float(ordered(across(best, better)));
  }

  // Calls visit(j) for each of this member's runs of four.
  template <typename Visit>
  __device__ static void each(i64 length, Visit visit) {
    for (i64 j = 4 * member(); j < length; j += 4 * CROWD) visit(j);
  }
};

// A member's runs of a row, which a warp keeps in registers, and a block makes again for each pass.
template <int CROWD>
struct Held {
  static constexpr int TURNS = SLOTS / 128;
  Quad runs[TURNS];

  // Calls visit(j, turn) for each run.
  template <typename Visit>
  __device__ static void each(i64 length, Visit visit) {
    if constexpr (CROWD == 32) {
#pragma unroll
      for (int turn = 0; turn < TURNS; turn++)
        if (int j = 128 * turn + 4 * Row<CROWD>::member(); j < int(length)) visit(j, turn);
    } else {
#pragma unroll 2
      for (i64 j = 4 * Row<CROWD>::member(); j < length; j += 4 * CROWD) visit(j, 0);
    }
  }

  // The runs become those of `make(j, turn)`. Returns a function of the same arguments, which gives them.
  template <typename Make>
  __device__ auto become(i64 length, Make make) {
    if constexpr (CROWD == 32) each(length, [&](int j, int turn) { runs[turn] = make(j, turn); });
    return [this, make](i64 j, i64 turn) { return CROWD == 32 ? runs[turn] : make(j, turn); };
  }

  template <typename Runs>
  __device__ static float largest(i64 length, Runs given) {
    int best = -0x7fffffff - 1;
    each(length, [&](i64 j, int turn) {
      Quad quad = given(j, turn);
#pragma unroll
      for (int i = 0; i < 4; i++)
        if (j + i < length) best = max(best, ordered(__float_as_int(quad.at[i])));
    });
    return __int_as_float(ordered(Row<CROWD>::across(best, [](int a, int b) { return max(a, b); })));
  }
};

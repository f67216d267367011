// Twin: matmul.py, which states the order.
#include "share.cuh"

// One operand's SIDE x DEPTH tile, on its way from global to shared memory. Threads run along the axis
// that is contiguous in global memory.
template <int SIDE, int DEPTH, int TEAM, bool ALONG_K, bool QUADS>
struct Stage {
  static constexpr int WIDTH = QUADS ? 4 : 1;
  static constexpr int FAST = (ALONG_K ? DEPTH : SIDE) / WIDTH, RUNS = SIDE * DEPTH / WIDTH;
  static constexpr int COUNT = (RUNS + TEAM - 1) / TEAM;
  const float* starts[COUNT];
  i64 step;
  Run<WIDTH> held[COUNT];

  __device__ static int place(int i) { return threadIdx.x + i * TEAM; }
  __device__ static bool is_used(int i) { return RUNS % TEAM == 0 || place(i) < RUNS; }
  __device__ static int side(int i) { return ALONG_K ? place(i) / FAST : place(i) % FAST * WIDTH; }
  __device__ static int term(int i) { return ALONG_K ? place(i) % FAST * WIDTH : place(i) / FAST; }

  // Sides past the matrix's end read its last ones again. Their results are never stored.
  __device__ Stage(const float* matrix, i64 stride, i64 first, i64 end, i64 step, i64 first_term) : step(step) {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      starts[i] = matrix + min(first + side(i), end - (ALONG_K ? 1 : WIDTH)) * stride + (first_term + term(i)) * step;
  }

  template <bool WHOLE>
  __device__ void fetch(int remaining, float pad) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      if (is_used(i) && (WHOLE || term(i) < remaining)) {
        held[i] = Run<WIDTH>::of(starts[i]);
      } else {
#pragma unroll
        for (int j = 0; j < WIDTH; j++) held[i].at[j] = pad;
      }
      starts[i] += DEPTH * step;
    }
  }

  __device__ void store(float (*tile)[SIDE + 4]) const {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      if (!is_used(i)) continue;
      if (ALONG_K) {
#pragma unroll
        for (int j = 0; j < WIDTH; j++) tile[term(i) + j][side(i)] = held[i].at[j];
      } else {
        held[i].to(&tile[term(i)][side(i)]);
      }
    }
  }
};

namespace twin {

template <int TILE_M, int TILE_N, int DEPTH, int EACH_M, int EACH_N, int RESIDENT, int A_ALONG_K, int B_ALONG_K,
          int QUADS, bool RESUMES = false>
TWIN product(const float* __restrict__ a, const float* __restrict__ b, float* __restrict__ c, const float* bias,
             const float* gate, i64 outer, i64 inner, i64 pieces, i64 m, i64 n, i64 k, i64 length, i64 rectify,
             i64 a_outer, i64 a_inner, i64 a_row, i64 a_step, i64 b_outer, i64 b_inner, i64 b_step, i64 b_column,
             i64 c_outer, i64 c_inner, i64 c_piece, i64 c_row) {
  constexpr int ACROSS = TILE_N / EACH_N, TEAM = TILE_M / EACH_M * ACROSS;
  __shared__ __align__(16) float left[2][DEPTH][TILE_M + 4], right[2][DEPTH][TILE_N + 4];
  unsigned index = blockIdx.x;
  auto take = [&](unsigned count) {
    unsigned rest = count == 1 ? 0 : index % count;
    index = count == 1 ? index : index / count;
    return i64(rest);
  };
  i64 j0 = take((n + TILE_N - 1) / TILE_N) * TILE_N, i0 = take((m + TILE_M - 1) / TILE_M) * TILE_M;
  i64 piece = take(pieces), second = take(inner), first = index, k0 = piece * length;
  Stage<TILE_M, DEPTH, TEAM, A_ALONG_K, QUADS> next_a(a + first * a_outer + second * a_inner, a_row, i0, m, a_step, k0);
  Stage<TILE_N, DEPTH, TEAM, B_ALONG_K, QUADS> next_b(b + first * b_outer + second * b_inner, b_column, j0, n, b_step, k0);
  // A warp covers a patch of 4 x 8 threads, which shared memory serves in few turns.
  constexpr int PATCH = ACROSS < 8 ? ACROSS : 8, PATCHES = ACROSS / PATCH;
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int tx = warp % PATCHES * PATCH + lane / 2 % PATCH;
  int ty = warp / PATCHES * (32 / PATCH) + lane / (2 * PATCH) * 2 + lane % 2;

  // Terms past k are -0 times +0. Adding -0 changes no sum, not even -0.
  auto fetch = [&](int remaining) {
    if (remaining >= DEPTH) {
      next_a.template fetch<true>(remaining, -0.0f), next_b.template fetch<true>(remaining, 0.0f);
    } else {
      next_a.template fetch<false>(remaining, -0.0f), next_b.template fetch<false>(remaining, 0.0f);
    }
  };
  using Rows = Share<TILE_M, EACH_M>;
  using Columns = Share<TILE_N, EACH_N>;
  Rows x[2];
  Columns y[2];
  float sums[EACH_M][EACH_N] = {};
  if constexpr (RESUMES) {
    const float* earlier = c + first * c_outer + second * c_inner + piece * c_piece;
#pragma unroll
    for (int i = 0; i < EACH_M; i++)
#pragma unroll
      for (int j = 0; j < EACH_N; j++)
        if (i64 row = i0 + Rows::place(ty, i), column = j0 + Columns::place(tx, j); row < m && column < n)
          sums[i][j] = earlier[row * c_row + column];
  }
  int remaining = min(length, k - k0);
  fetch(remaining);
  next_a.store(left[0]), next_b.store(right[0]);
  __syncthreads();
  x[0].load(left[0][0], ty), y[0].load(right[0][0], tx);
  for (int turn = 0; remaining > 0; turn ^= 1) {
    remaining -= DEPTH;
    fetch(remaining);
#pragma unroll
    for (int term = 0; term < DEPTH; term++) {
      int from = turn;
      if (term == DEPTH - 1) {
        from ^= 1;
        next_a.store(left[from]), next_b.store(right[from]);
        __syncthreads();
      }
      x[(term + 1) % 2].load(left[from][(term + 1) % DEPTH], ty);
      y[(term + 1) % 2].load(right[from][(term + 1) % DEPTH], tx);
#pragma unroll
      for (int i = 0; i < EACH_M; i++)
#pragma unroll
        for (int j = 0; j < EACH_N; j++) sums[i][j] = fmaf(x[term % 2][i], y[term % 2][j], sums[i][j]);
    }
  }

  // A thread's runs are read and written whole where they can be. That has no branches, so loads overlap.
  constexpr int RUN = Columns::RUN, ROWS = Rows::RUN;
  i64 origin = first * c_outer + second * c_inner + piece * c_piece;
#pragma unroll
  for (int top = 0; top < EACH_M; top += ROWS) {
    i64 row = i0 + Rows::place(ty, top), starts[ROWS], misfit = n | u64(c) / 4 | u64(gate) / 4 | u64(bias) / 4;
#pragma unroll
    for (int i = 0; i < ROWS; i++) misfit |= starts[i] = origin + min(row + i, m - 1) * c_row;
    auto finish = [&](auto whole) {
      using Part = decltype(whole);
      constexpr int WIDTH = sizeof(Part) / 4;
#pragma unroll
      for (int run = 0; run < EACH_N; run += WIDTH) {
        i64 column = j0 + Columns::place(tx, run);
        if (column >= n) continue;
        Part shift = bias ? Part::of(bias + column) : whole, tests[ROWS];
#pragma unroll
        for (int i = 0; i < ROWS; i++) tests[i] = gate ? Part::of(gate + starts[i] + column) : whole;
#pragma unroll
        for (int i = 0; i < ROWS; i++) {
          Part out;
#pragma unroll
          for (int j = 0; j < WIDTH; j++) {
            float value = sums[top + i][run + j] + (bias ? shift.at[j] : -0.0f);
            out.at[j] = (rectify && value <= 0.0f) || (gate && tests[i].at[j] <= 0.0f) ? 0.0f : value;
          }
          if (row + i < m) out.to(c + starts[i] + column);
        }
      }
    };
    misfit % RUN == 0 ? finish(Run<RUN>{}) : finish(Run<1>{});
  }
}

template <int... TILING, typename... Arguments>
TWIN resumed_product(Arguments... arguments) {
  product<TILING..., true>(arguments...);
}

}  // namespace twin

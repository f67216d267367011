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

  __device__ void fetch_first(int lacking, float pad) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
#pragma unroll
      for (int j = 0; j < WIDTH; j++) held[i].at[j] = pad;
      if (is_used(i) && term(i) >= lacking) held[i] = Run<WIDTH>::of(starts[i]);
    }
  }

  __device__ void fetch() {
#pragma unroll
    for (int i = 0; i < COUNT; i++)
      if (is_used(i)) held[i] = Run<WIDTH>::of(starts[i] += DEPTH * step);
  }

  // With SWAP = 1, each pair of neighbours changes places.
  template <int SWAP>
  __device__ void store(float (*tile)[SIDE + 4]) const {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
      if (!is_used(i)) continue;
      if constexpr (ALONG_K || !QUADS) {
#pragma unroll
        for (int j = 0; j < WIDTH; j++) tile[term(i) + j][side(i) ^ SWAP] = held[i].at[j];
      } else {
        make_quad([&](int j) { return held[i].at[j ^ SWAP]; }).to(&tile[term(i)][side(i)]);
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
  i64 piece = take(pieces), second = take(inner), first = index;
  int terms = min(length, k - piece * length), turns = max(1, (terms + DEPTH - 1) / DEPTH), lacking = turns * DEPTH - terms;
  i64 k0 = piece * length - lacking;
  Stage<TILE_M, DEPTH, TEAM, A_ALONG_K, QUADS> next_a(a + first * a_outer + second * a_inner, a_row, i0, m, a_step, k0);
  Stage<TILE_N, DEPTH, TEAM, B_ALONG_K, QUADS> next_b(b + first * b_outer + second * b_inner, b_column, j0, n, b_step, k0);
  // A warp covers a patch of 4 x 8 threads, which shared memory serves in few turns.
  constexpr int PATCH = ACROSS < 8 ? ACROSS : 8, PATCHES = ACROSS / PATCH;
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  int tx = warp % PATCHES * PATCH + lane / 2 % PATCH;
  int ty = warp / PATCHES * (32 / PATCH) + lane / (2 * PATCH) * 2 + lane % 2;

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
  // Whole runs are loaded and stored, so an even column's sum and factor would both lie in the bank of even
  // registers. Swapping the factors lets an fma read both at once.
  auto store = [&](int turn) { next_a.template store<0>(left[turn]), next_b.template store<1>(right[turn]); };
  // The first turn takes the odd terms, after others that are -0 times +0. Adding -0 changes no sum.
  next_a.fetch_first(lacking, -0.0f), next_b.fetch_first(lacking, 0.0f);
  store(0);
  if (turns > 1) next_a.fetch(), next_b.fetch();
  __syncthreads();
  x[0].load(left[0][0], ty), y[0].load(right[0][0], tx);
  // Loads start a whole turn ahead, since the compiler would put them off within one. A block that has its
  // multiprocessor to itself also stores early, so that its barrier finds little to wait for.
  constexpr bool IS_ALONE = RESIDENT == 1;
#pragma unroll 1
  for (int turn = 0; turns--; turn ^= 1) {
#pragma unroll
    for (int term = 0; term < DEPTH; term++) {
      if (term == (IS_ALONE ? DEPTH / 2 : DEPTH - 1)) store(turn ^ 1);
      if (IS_ALONE && term == DEPTH / 2 && turns > 1) next_a.fetch(), next_b.fetch();
      if (term == DEPTH - 1) __syncthreads();
      int from = term == DEPTH - 1 ? turn ^ 1 : turn;
      x[(term + 1) % 2].load(left[from][(term + 1) % DEPTH], ty);
      y[(term + 1) % 2].load(right[from][(term + 1) % DEPTH], tx);
      add_products(sums, [&](int i) { return x[term % 2][i]; }, [&](int j) { return y[term % 2][j ^ 1]; });
    }
    if (!IS_ALONE && turns > 1) next_a.fetch(), next_b.fetch();
  }

  // A thread's runs are read and written whole where they can be. That has no branches, so loads overlap.
  constexpr int RUN = Columns::RUN, ROWS = Rows::RUN;
  i64 origin = first * c_outer + second * c_inner + piece * c_piece;
  if (!gate && !rectify && i0 + TILE_M <= m && j0 + TILE_N <= n && (origin | c_row | u64(c) / 4 | u64(bias) / 4) % RUN == 0) {
    c += origin + (i0 + Rows::place(ty, 0)) * c_row + j0 + Columns::place(tx, 0);
    Columns shifts;
    if (bias) shifts.load(bias + j0, tx);
#pragma unroll
    for (int i = 0; i < EACH_M; i++)
#pragma unroll
      for (int run = 0; run < EACH_N; run += RUN) {
        Run<RUN> out;
#pragma unroll
        for (int j = 0; j < RUN; j++) out.at[j] = sums[i][run + j] + (bias ? shifts[run + j] : -0.0f);
        out.to(c + Rows::place(0, i) * c_row + Columns::place(0, run));
      }
    return;
  }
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

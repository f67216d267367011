// A thread's share of a product's tile.
#pragma once
#include "common.cuh"

// Its rows or columns come in runs of up to four, so that it reads each run with one load.
template <int SIDE, int EACH>
struct Share {
  static constexpr int RUN = EACH < 4 ? EACH : 4, RUNS = EACH / RUN;
  Run<RUN> runs[RUNS];

  __device__ static int place(int thread, int i) { return i / RUN * (SIDE / RUNS) + thread * RUN + i % RUN; }
  __device__ float operator[](int i) const { return runs[i / RUN].at[i % RUN]; }

  __device__ void load(const float* line, int thread) {
#pragma unroll
    for (int i = 0; i < RUNS; i++) runs[i] = Run<RUN>::of(line + place(thread, i * RUN));
  }
};

// One more term of each sum. Going to and fro, each fma shares a factor with the one before, and so reads
// two registers and not three.
template <int EACH_M, int EACH_N, typename Left, typename Right>
__device__ inline void add_products(float (&sums)[EACH_M][EACH_N], Left left, Right right) {
#pragma unroll
  for (int i = 0; i < EACH_M; i++)
#pragma unroll
    for (int step = 0; step < EACH_N; step++) {
      int j = i % 2 ? EACH_N - 1 - step : step;
      sums[i][j] = fmaf(left(i), right(j), sums[i][j]);
    }
}

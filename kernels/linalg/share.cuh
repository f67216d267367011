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

// A block's share of a product whose factors are copied into shared memory several turns ahead.
#pragma once
#include "share.cuh"

// Start to copy WIDTH floats, or zeros, to shared memory. `source` is read only if `is_real`.
template <int WIDTH>
__device__ inline void copy_soon(float* target, const float* source, bool is_real) {
#if __CUDA_ARCH__ >= 800
  unsigned address = __cvta_generic_to_shared(target), bytes = is_real ? 4 * WIDTH : 0;
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(source), "n"(4 * WIDTH), "r"(bytes));
#else
  (is_real ? Run<WIDTH>::of(source) : Run<WIDTH>{}).to(target);
#endif
}

// Close a group of copies, and wait until at most PENDING groups are under way.
template <int PENDING>
__device__ inline void close_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group; cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
}

// Start to copy the first `rows` x `columns` of a matrix into a tile, whose rest becomes zeros.
template <int TEAM, int WIDTH, int COLUMNS, int ROWS, int PITCH>
__device__ inline void copy_tile(float (&tile)[ROWS][PITCH], const float* matrix, int stride, int rows, int columns) {
  constexpr int ACROSS = COLUMNS / WIDTH;
#pragma unroll
  for (int first = 0; first < ROWS * ACROSS; first += TEAM) {
    int place = first + threadIdx.x, i = unsigned(place) / ACROSS, j = unsigned(place) % ACROSS * WIDTH;
    if (first + TEAM <= ROWS * ACROSS || i < ROWS)
      copy_soon<WIDTH>(&tile[i][j], matrix + (i * stride + j), i < rows && j < columns);
  }
}

// The left tile has a line for each row if ALONG_K, and otherwise for each term, as the right one has.
// Four spare floats a line keep the threads that fill a column in different banks.
template <int TILE_M, int TILE_N, int DEPTH, int EACH_M, int EACH_N, bool ALONG_K>
struct Pipeline {
  static constexpr int ACROSS = TILE_N / EACH_N, DOWN = TILE_M / EACH_M, TEAM = ACROSS * DOWN, STAGES = 3;
  using Rows = Share<TILE_M, EACH_M>;
  using Columns = Share<TILE_N, EACH_N>;
  struct alignas(16) Stage {
    float left[ALONG_K ? TILE_M : DEPTH][ALONG_K ? DEPTH + 4 : TILE_M], right[DEPTH][TILE_N + 4 * ALONG_K];
  };
  float sums[EACH_M][EACH_N] = {};
  // Neighbouring threads read the same floats of one tile or the other, which shared memory serves at once.
  int tx = threadIdx.x / 2 % ACROSS, ty = threadIdx.x / (2 * ACROSS) * 2 + threadIdx.x % 2;

  __device__ int row(int i) const { return ALONG_K ? ty + i * DOWN : Rows::place(ty, i); }
  __device__ int column(int j) const { return Columns::place(tx, j); }

  // `fetch(stage, first)` starts the copies of DEPTH terms.
  template <typename Fetch>
  __device__ void run(int k, Fetch fetch) {
    __shared__ Stage stages[STAGES];
#pragma unroll 1
    for (int first = (1 - STAGES) * DEPTH, turn = 0; first < k; first += DEPTH) {
      int ahead = first + (STAGES - 1) * DEPTH;
      if (ahead < k) fetch(stages[turn], ahead);
      turn = turn == STAGES - 1 ? 0 : turn + 1;
      if (first >= 0 && k - first >= DEPTH) {
#pragma unroll
        for (int term = 0; term < DEPTH; term += 4) extend<4>(stages[turn], term);
      } else if (first >= 0) {
        for (int term = 0; term < k - first; term++) extend<1>(stages[turn], term);
      }
      close_copies<STAGES - 2>();
      __syncthreads();
    }
  }

  template <int TERMS>
  __device__ void extend(const Stage& stage, int first) {
    Run<TERMS> along[EACH_M];
    if constexpr (ALONG_K) {
#pragma unroll
      for (int i = 0; i < EACH_M; i++) along[i] = Run<TERMS>::of(&stage.left[row(i)][first]);
    }
#pragma unroll
    for (int term = 0; term < TERMS; term++) {
      Rows x;
      Columns y;
      if constexpr (!ALONG_K) x.load(stage.left[first + term], ty);
      y.load(stage.right[first + term], tx);
      add_products(sums, [&](int i) { return ALONG_K ? along[i].at[term] : x[i]; }, [&](int j) { return y[j]; });
    }
  }

  // Finish and store the first `rows` x `columns` results. Row i starts `start_of(i)` into `out` and `gate`.
  template <typename Start>
  __device__ void store(float* __restrict__ out, const float* __restrict__ bias, const float* __restrict__ gate,
                        bool rectify, int rows, int columns, int stride, Start start_of) {
    i64 starts[EACH_M];
#pragma unroll
    for (int i = 0; i < EACH_M; i++) starts[i] = start_of(min(row(i), rows - 1));
    auto finish = [&](auto whole) {
      using Part = decltype(whole);
      constexpr int WIDTH = sizeof(Part) / 4;
#pragma unroll
      for (int run = 0; run < EACH_N; run += WIDTH) {
        if (column(run) >= columns) continue;
        Part shift = bias ? Part::of(bias + column(run)) : whole, tests[EACH_M];
#pragma unroll
        for (int i = 0; i < EACH_M; i++) tests[i] = gate ? Part::of(gate + starts[i] + column(run)) : whole;
#pragma unroll
        for (int i = 0; i < EACH_M; i++) {
          Part result;
#pragma unroll
          for (int j = 0; j < WIDTH; j++) {
            float value = sums[i][run + j] + (bias ? shift.at[j] : -0.0f);
            result.at[j] = (rectify && value <= 0.0f) || (gate && tests[i].at[j] <= 0.0f) ? 0.0f : value;
          }
          if (row(i) < rows) result.to(out + starts[i] + column(run));
        }
      }
    };
    u64 misfit = stride | (u64(out) | u64(gate) | u64(bias)) / 4;
    misfit % Columns::RUN == 0 ? finish(Run<Columns::RUN>{}) : finish(Run<1>{});
  }
};

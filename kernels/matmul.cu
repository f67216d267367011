// The matrix product. Twin: matmul.py, which states the order.
#include "common.cuh"

// One operand's SIDE x DEPTH tile on its way from global to shared memory. Threads run along the
// axis that is contiguous in global memory.
template <int SIDE, int DEPTH, bool ALONG_K>
struct Stage {
  static constexpr int COUNT = SIDE * DEPTH / THREADS;
  static constexpr int FAST = ALONG_K ? DEPTH : SIDE;
  float held[COUNT];

  __device__ static int side(int i) { return ALONG_K ? slow(i) : threadIdx.x % FAST; }
  __device__ static int term(int i) { return ALONG_K ? threadIdx.x % FAST : slow(i); }
  __device__ static int slow(int i) { return threadIdx.x / FAST + i * (THREADS / FAST); }

  __device__ void fetch(const float* origin, i64 side_stride, i64 step, int sides, i64 terms, float pad) {
    const float* first = origin + side(0) * side_stride + term(0) * step;
    i64 hop = (THREADS / FAST) * (ALONG_K ? side_stride : step);
    if (sides >= SIDE && terms >= DEPTH) {
#pragma unroll
      for (int i = 0; i < COUNT; i++) held[i] = __ldg(first + i * hop);
    } else {
#pragma unroll
      for (int i = 0; i < COUNT; i++) held[i] = side(i) < sides && term(i) < terms ? __ldg(first + i * hop) : pad;
    }
  }

  __device__ void store(float (*tile)[SIDE + 4]) const {
#pragma unroll
    for (int i = 0; i < COUNT; i++) tile[term(i)][side(i)] = held[i];
  }
};

// A thread's rows or columns come in runs of up to four, so that it reads each run with one load.
template <int EACH>
__device__ inline int place(int thread, int i) {
  constexpr int RUN = EACH < 4 ? EACH : 4;
  return i / RUN * (16 * RUN) + thread * RUN + i % RUN;
}

template <int SIDE, int DEPTH, bool A_ALONG_K, bool B_ALONG_K>
__device__ void multiply(const float* a, const float* b, float* c, const float* bias, i64 has_bias, i64 m, i64 n,
                         i64 k, i64 a_batch, i64 a_row, i64 a_step, i64 b_batch, i64 b_step, i64 b_column,
                         i64 c_batch, i64 c_row) {
  constexpr int EACH = SIDE / 16;
  __shared__ __align__(16) float left[2][DEPTH][SIDE + 4], right[2][DEPTH][SIDE + 4];
  unsigned across = (n + SIDE - 1) / SIDE, down = (m + SIDE - 1) / SIDE;
  i64 j0 = i64(blockIdx.x % across) * SIDE, i0 = i64(blockIdx.x / across % down) * SIDE;
  i64 batch = blockIdx.x / across / down;
  a += batch * a_batch + i0 * a_row;
  b += batch * b_batch + j0 * b_column;
  int rows = min(m - i0, i64(SIDE)), columns = min(n - j0, i64(SIDE));
  int tx = threadIdx.x % 16, ty = threadIdx.x / 16;

  // Terms past k are -0 times +0. Adding -0 changes no sum, not even -0.
  Stage<SIDE, DEPTH, A_ALONG_K> next_a;
  Stage<SIDE, DEPTH, B_ALONG_K> next_b;
  next_a.fetch(a, a_row, a_step, rows, k, -0.0f);
  next_b.fetch(b, b_column, b_step, columns, k, 0.0f);
  float sums[EACH][EACH] = {};
  int turn = 0;
  for (i64 remaining = k; remaining > 0; remaining -= DEPTH, turn ^= 1) {
    next_a.store(left[turn]);
    next_b.store(right[turn]);
    __syncthreads();
    if (remaining > DEPTH) {
      a += DEPTH * a_step;
      b += DEPTH * b_step;
      next_a.fetch(a, a_row, a_step, rows, remaining - DEPTH, -0.0f);
      next_b.fetch(b, b_column, b_step, columns, remaining - DEPTH, 0.0f);
    }
#pragma unroll
    for (int term = 0; term < DEPTH; term++) {
      float x[EACH], y[EACH];
#pragma unroll
      for (int i = 0; i < EACH; i++) {
        x[i] = left[turn][term][place<EACH>(ty, i)];
        y[i] = right[turn][term][place<EACH>(tx, i)];
      }
#pragma unroll
      for (int i = 0; i < EACH; i++)
#pragma unroll
        for (int j = 0; j < EACH; j++) sums[i][j] = fmaf(x[i], y[j], sums[i][j]);
    }
  }
  c += batch * c_batch + i0 * c_row + j0;
#pragma unroll
  for (int i = 0; i < EACH; i++)
#pragma unroll
    for (int j = 0; j < EACH; j++) {
      int row = place<EACH>(ty, i), column = place<EACH>(tx, j);
      if (row < rows && column < columns) c[row * c_row + column] = has_bias ? sums[i][j] + bias[j0 + column] : sums[i][j];
    }
}

#define VARIANT(SIDE, DEPTH, LAYOUT, A_ALONG_K, B_ALONG_K)                                                    \
  KERNEL __launch_bounds__(THREADS, 2) matmul_##SIDE##_##LAYOUT(                                              \
      const float* a, const float* b, float* c, const float* bias, i64 has_bias, i64 batches, i64 m, i64 n,   \
      i64 k, i64 a_batch, i64 a_row, i64 a_step, i64 b_batch, i64 b_step, i64 b_column, i64 c_batch,          \
      i64 c_row) {                                                                                            \
    multiply<SIDE, DEPTH, A_ALONG_K, B_ALONG_K>(a, b, c, bias, has_bias, m, n, k, a_batch, a_row, a_step,     \
                                                b_batch, b_step, b_column, c_batch, c_row);                   \
  }
#define TILE(SIDE, DEPTH)                \
  VARIANT(SIDE, DEPTH, nn, true, false)  \
  VARIANT(SIDE, DEPTH, nt, true, true)   \
  VARIANT(SIDE, DEPTH, tn, false, false) \
  VARIANT(SIDE, DEPTH, tt, false, true)

TILE(128, 8)
TILE(64, 16)
TILE(32, 32)
TILE(16, 64)

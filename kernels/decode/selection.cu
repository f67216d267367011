// Twin: selection.py. One block takes one chunk.
#include "rows.cuh"

constexpr int EACH = 16, CHUNK = EACH * THREADS, MAX_BEST = 64;
constexpr i64 EMPTY = -0x7fffffffffffffffll - 1;

__device__ inline int count_above(i64 key, const i64* others, int count) {
  int above = 0;
#pragma unroll 8
  for (int i = 0; i < count; i++) above += others[i] > key;
  return above;
}

namespace twin {

TWIN narrow(const float* __restrict__ logits, const i64* row, const i64* __restrict__ keys, i64* out, i64 rows, i64 size,
            i64 best) {
  __shared__ i64 tops[THREADS], found[EACH * MAX_BEST], bar;
  __shared__ int count;
  const float* x = logits + (row ? min(row[0], rows - 1) * size : 0);
  i64 held[EACH], top = EMPTY, first = i64(blockIdx.x) * CHUNK + threadIdx.x;
  if (logits) {
#pragma unroll
    for (int turn = 0; turn < EACH; turn++) {
      float value = x[min(first + turn * THREADS, size - 1)];
      u64 rank = value == value ? ordered(__float_as_int(value + 0.0f)) : 0x7fffffff;
      held[turn] = rank << 32 | ~unsigned(first + turn * THREADS);
    }
  } else {
#pragma unroll
    for (int turn = 0; turn < EACH; turn++) held[turn] = keys[min(first + turn * THREADS, size - 1)];
  }
#pragma unroll
  for (int turn = 0; turn < EACH; turn++) top = max(top, held[turn] = first + turn * THREADS < size ? held[turn] : EMPTY);
  tops[threadIdx.x] = top;
  if (threadIdx.x == 0) bar = EMPTY + 1, count = 0;
  __syncthreads();
  // Nothing below the `best`th of the threads' tops can be among the best, and only that many threads have more.
  if (top != EMPTY && count_above(top, tops, THREADS) == best - 1) bar = top;
  __syncthreads();
#pragma unroll
  for (int turn = 0; turn < EACH; turn++)
    if (held[turn] >= bar) found[atomicAdd(&count, 1)] = held[turn];
  __syncthreads();
  for (int i = threadIdx.x; i < max(count, int(best)); i += THREADS) {
    int place = i < count ? count_above(found[i], found, count) : i;
    if (place < best) out[place * i64(gridDim.x) + blockIdx.x] = i < count ? found[i] : EMPTY;
  }
}

}  // namespace twin

// Twin: losses.py. One block takes one row.
#include "batches.cuh"
#include "elementary.cuh"
#include "fold.cuh"

// Writes a padding row's zeros, and says whether the block's row is one.
__device__ bool pad(const Cursor* cursor, float* losses, float* out, i64 width) {
  if (blockIdx.x < cursor->valid) return false;
  for (i64 j = threadIdx.x; j < width; j += THREADS) out[j] = 0.0f;
  if (threadIdx.x == 0) losses[blockIdx.x] = 0.0f;
  return true;
}

KERNEL cross_entropy(const float* logits, const int* labels, const Cursor* cursor, float* losses, float* gradient,
                     i64 rows, i64 width) {
  const float* x = logits + blockIdx.x * width;
  float* out = gradient + blockIdx.x * width;
  if (pad(cursor, losses, out, width)) return;
  int label = labels[blockIdx.x];
  float top = -infinity();
  for (i64 j = threadIdx.x; j < width; j += THREADS) top = fmaxf(top, x[j]);
  top = across_block(top, [](float a, float b) { return fmaxf(a, b); });
  float total = row_sum(width, [=](i64 j) { return exact_exp(x[j] - top); });
  if (threadIdx.x == 0) losses[blockIdx.x] = (top - x[label]) + exact_log(total);
  float inverse = 1.0f / total;
  for (i64 j = threadIdx.x; j < width; j += THREADS) {
    float share = exact_exp(x[j] - top) * inverse;
    out[j] = j == label ? share - 1.0f : share;
  }
}

KERNEL squared_error(const float* outputs, const float* targets, const Cursor* cursor, float* losses,
                     float* gradient, i64 rows, i64 width) {
  const float *x = outputs + blockIdx.x * width, *y = targets + blockIdx.x * width;
  float* out = gradient + blockIdx.x * width;
  if (pad(cursor, losses, out, width)) return;
  float total = row_sum(width, [=](i64 j) {
    float error = x[j] - y[j];
    out[j] = 2.0f * error;
    return error * error;
  });
  if (threadIdx.x == 0) losses[blockIdx.x] = total;
}

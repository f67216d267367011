// Twin: fold.py.
#include "fold.cuh"

KERNEL fold(float* parts, float* out, i64 count, i64 width) {
  i64 i = thread_index();
  if (i < width) out[i] = fold_in_place(parts + i, count, width);
}

KERNEL add(const float* left, const float* right, float* out, i64 size) {
  i64 i = thread_index();
  if (i < size) out[i] = left[i] + right[i];
}

KERNEL row_sums(const float* x, float* out, i64 rows, i64 length, i64 stride) {
  const float* row = x + blockIdx.x * length;
  float sum = row_sum(length, [=](i64 j) { return row[j]; });
  if (threadIdx.x == 0) out[blockIdx.x * stride] = sum;
}

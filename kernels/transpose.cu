// Twin: transpose.py.
#include "common.cuh"

KERNEL transpose(const float* x, float* y, i64 batches, i64 rows, i64 columns) {
  i64 i = thread_index(), within = i % (rows * columns);
  if (i < batches * rows * columns) y[i] = x[i - within + within % rows * columns + within / rows];
}

// Twin: activations.py.
#include "common.cuh"

KERNEL relu(const float* x, float* y, i64 size) {
  i64 i = thread_index();
  if (i < size) y[i] = x[i] <= 0.0f ? 0.0f : x[i];
}

KERNEL relu_backward(const float* y, const float* dy, float* dx, i64 size) {
  i64 i = thread_index();
  if (i < size) dx[i] = y[i] <= 0.0f ? 0.0f : dy[i];
}

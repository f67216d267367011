// Twin: class_weights.py.
#include "common.cuh"

namespace twin {

TWIN weigh_classes(const int* labels, const float* weights, float* losses, float* gradient, i64 rows, i64 width,
                   i64 classes) {
  i64 row = thread_index(), j = peel(row, width);
  if (row >= rows) return;
  float weight = weights[labels[row]];
  gradient[thread_index()] *= weight;
  if (j == 0) losses[row] *= weight;
}

}  // namespace twin

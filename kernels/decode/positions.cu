// Twin: positions.py.
#include "common.cuh"

namespace twin {

TWIN take(const float* table, const i64* place, float* row, i64 rows, i64 width) {
  if (i64 j = thread_index(); j < width) row[j] = table[min(*place, rows - 1) * width + j];
}

TWIN put(const float* row, const i64* place, float* table, i64 rows, i64 width) {
  if (i64 j = thread_index(); j < width) table[min(*place, rows - 1) * width + j] = row[j];
}

}  // namespace twin

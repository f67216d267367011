// Twin: scatter.py. The thread of a target's first term adds them all.
#include "common.cuh"

namespace twin {

TWIN add_rows(const float* __restrict__ x, const i64* __restrict__ targets, const i64* __restrict__ order, float* out,
              i64 outer, i64 count, i64 length, i64 inner) {
  i64 line = thread_index(), j = peel(line, inner), place = peel(line, count), row = targets[place];
  if (line >= outer || row < 0 || row >= length || (place > 0 && targets[place - 1] == row)) return;
  out += (line * length + row) * inner + j;
  float sum = *out;
  for (; place < count && targets[place] == row; place++) sum += x[(line * count + order[place]) * inner + j];
  *out = sum;
}

}  // namespace twin

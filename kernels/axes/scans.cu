// Twin: scans.py.
#include "common.cuh"

namespace twin {

TWIN scan(const float* __restrict__ x, float* __restrict__ out, i64 outer, i64 length, i64 inner, i64 multiplies) {
  i64 line = thread_index(), j = peel(line, inner);
  if (line >= outer) return;
  double total = double(multiplies);
#pragma unroll 8
  for (i64 row = 0; row < length; row++) {
    i64 at = (line * length + row) * inner + j;
    total = multiplies ? total * x[at] : total + x[at];
    out[at] = float(total);
  }
}

}  // namespace twin

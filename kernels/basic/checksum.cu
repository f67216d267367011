// Twin: checksum.py.
#include "rows.cuh"

constexpr int ROW = 8192;

namespace twin {

TWIN row_sums(const float* __restrict__ x, const i64* __restrict__ factors, i64* out, i64 size) {
  i64 start = i64(blockIdx.x) * ROW;
  u64 total = 0;
#pragma unroll 8
  for (int j = threadIdx.x; j < ROW; j += THREADS)
    total += start + j < size ? unsigned(__float_as_int(x[start + j])) * u64(factors[j]) : 0;
  total = Row<THREADS>::across(total, [](u64 a, u64 b) { return a + b; });
  if (threadIdx.x == 0) out[blockIdx.x] = total;
}

}  // namespace twin

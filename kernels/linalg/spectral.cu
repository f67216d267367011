// Twin: spectral.py.
#include "rows.cuh"

namespace twin {

TWIN to_unit(const float* x, float* unit, float* norm, i64 size) {
  float length = sqrtf(Row<THREADS>::sum(size, [&](i64 j, i64) {
    Quad a = load_quad(x + j, size - j);
    return make_quad([&](int i) { return a.at[i] * a.at[i]; });
  }));
  length = length < 1e-12f ? 1e-12f : length;
  if (threadIdx.x == 0) norm[0] = length;
  for (i64 j = threadIdx.x; j < size; j += THREADS) unit[j] = x[j] / length;
}

TWIN rescale(const float* x, const float* sigma, const float* dots, const float* direction, float* y, i64 groups,
             i64 size, float gain) {
  i64 i = thread_index(), group = i, j = peel(group, size);
  if (group < groups) y[i] = (dots ? x[i] - (dots[group] / sigma[0]) * direction[j] : x[i]) * (gain / sigma[0]);
}

}  // namespace twin

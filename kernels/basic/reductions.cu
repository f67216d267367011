// Twin: reductions.py. One block takes one chunk.
#include "rows.cuh"

enum Reduce { SUM, SQUARED, DOT, MIN, MAX };

namespace twin {

template <int KIND>
TWIN reduce(const float* x, const float* other, float* out, i64 size, i64 chunk, float scale) {
  x += blockIdx.x * chunk;
  i64 length = min(chunk, size - blockIdx.x * chunk);
  float result, centre = KIND == SQUARED && other ? other[0] : 0.0f;
  if constexpr (KIND >= MIN) {
    result = Row<THREADS>::extreme<KIND == MAX>(x, length);
  } else {
    result = Row<THREADS>::sum(length, [&](i64 j, i64) {
      Quad a = load_quad(x + j, length - j), b = KIND == DOT ? load_quad(other + j, length - j) : a;
      return KIND == SUM ? a : make_quad([&](int i) { return (a.at[i] - centre) * (b.at[i] - centre); });
    });
  }
  if (threadIdx.x == 0) out[blockIdx.x] = result * scale;
}

}  // namespace twin

// Twin: elementwise.py. A thread takes four neighbours of the last axis.
#include "common.cuh"

enum Elementwise { FILL, COPY, ADD, MIX, SCALE, SCALE_ADD };

__device__ inline Quad fetch(const float* start, i64 stride, i64 count) {
  return stride == 1 ? load_quad(start, count) : make_quad([&](int i) { return i < count ? start[i * stride] : 0.0f; });
}

namespace twin {

template <int KIND>
TWIN elementwise(float* out, const float* a, const float* b, float s, i64 n0, i64 n1, i64 n2, i64 n3,
                 i64 out0, i64 out1, i64 out2, i64 out3, i64 a0, i64 a1, i64 a2, i64 a3,
                 i64 b0, i64 b1, i64 b2, i64 b3) {
  i64 i0 = thread_index(), i3 = 4 * peel(i0, (n3 + 3) / 4), i2 = 0, i1 = 0, count = n3 - i3;
  if (n2 > 1) i2 = peel(i0, n2), i1 = peel(i0, n1);
  if (i0 >= n0) return;
  Quad x = a ? fetch(a + i0 * a0 + i1 * a1 + i2 * a2 + i3 * a3, a3, count) : Quad{};
  Quad y = b ? fetch(b + i0 * b0 + i1 * b1 + i2 * b2 + i3 * b3, b3, count) : Quad{};
  Quad z = make_quad([&](int i) {
    if (KIND == FILL) return s;
    if (KIND == COPY) return x.at[i];
    if (KIND == ADD) return x.at[i] + y.at[i];
    if (KIND == MIX) return (1.0f - s) * x.at[i] + s * y.at[i];
    return KIND == SCALE ? s * x.at[i] : s * x.at[i] + y.at[i];
  });
  out += i0 * out0 + i1 * out1 + i2 * out2 + i3 * out3;
  if (out3 == 1) return store_quad(out, count, z);
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (i < count) out[i * out3] = z.at[i];
}

}  // namespace twin

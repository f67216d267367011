// Twin: pointwise.py. `formula` comes from the preamble. A thread takes four neighbours of the last axis.
#include "common.cuh"

template <int ARITY>
__device__ inline float element(const Quad (&x)[6], int i) {
  auto call = [](auto... values) { return float(formula(values...)); };
  if constexpr (ARITY == 1) return call(x[0].at[i]);
  else if constexpr (ARITY == 2) return call(x[0].at[i], x[1].at[i]);
  else if constexpr (ARITY == 3) return call(x[0].at[i], x[1].at[i], x[2].at[i]);
  else if constexpr (ARITY == 4) return call(x[0].at[i], x[1].at[i], x[2].at[i], x[3].at[i]);
  else if constexpr (ARITY == 5) return call(x[0].at[i], x[1].at[i], x[2].at[i], x[3].at[i], x[4].at[i]);
  else return call(x[0].at[i], x[1].at[i], x[2].at[i], x[3].at[i], x[4].at[i], x[5].at[i]);
}

namespace twin {

template <int FORMULA, int ARITY>
TWIN apply(i64 loop, i64 operands, float* out, const float* a, const float* b, const float* c, const float* d,
           const float* e, const float* f, float a_value, float b_value, float c_value, float d_value, float e_value,
           float f_value, i64 n0, i64 n1, i64 n2, i64 n3, i64 out0, i64 out1, i64 out2, i64 out3,
           i64 a0, i64 a1, i64 a2, i64 a3, i64 b0, i64 b1, i64 b2, i64 b3, i64 c0, i64 c1, i64 c2, i64 c3,
           i64 d0, i64 d1, i64 d2, i64 d3, i64 e0, i64 e1, i64 e2, i64 e3, i64 f0, i64 f1, i64 f2, i64 f3) {
  i64 i0 = thread_index(), i3 = 4 * peel(i0, (n3 + 3) / 4), i2 = 0, i1 = 0, count = n3 - i3;
  if (n2 > 1) i2 = peel(i0, n2);
  if (n1 > 1) i1 = peel(i0, n1);
  if (i0 >= n0) return;
  auto fetch = [&](int operand, const float* x, float value, i64 s0, i64 s1, i64 s2, i64 s3) {
    if (operand >= ARITY || !x) return Quad{{value, value, value, value}};
    x += i0 * s0 + i1 * s1 + i2 * s2 + i3 * s3;
    return s3 == 1 ? load_quad(x, count) : make_quad([&](int i) { return x[i < count ? i * s3 : 0]; });
  };
  Quad x[6] = {fetch(0, a, a_value, a0, a1, a2, a3), fetch(1, b, b_value, b0, b1, b2, b3),
               fetch(2, c, c_value, c0, c1, c2, c3), fetch(3, d, d_value, d0, d1, d2, d3),
               fetch(4, e, e_value, e0, e1, e2, e3), fetch(5, f, f_value, f0, f1, f2, f3)};
  Quad z = make_quad([&](int i) { return element<ARITY>(x, i); });
  out += i0 * out0 + i1 * out1 + i2 * out2 + i3 * out3;
  if (out3 == 1) return store_quad(out, count, z);
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (i < count) out[i * out3] = z.at[i];
}

}  // namespace twin

// Twin: activations.py. A thread takes four elements.
#include "elementary.cuh"

enum Curve { RELU, TANH, LOGISTIC, EXP, LEAKY, SINK, GELU, LOG };

template <int CURVE>
__device__ float value_at(float x, float slope) {
  if (CURVE == RELU) return x <= 0.0f ? 0.0f : x;
  if (CURVE == TANH) return exact_tanh(x);
  if (CURVE == LOGISTIC) return logistic(x);
  if (CURVE == EXP) return exact_exp(x);
  if (CURVE == LEAKY) return x > 0.0f ? x : x * slope;
  if (CURVE == SINK) return fabsf(x) <= 4.0f ? x * 0.125f + 0.5f : x < 0.0f ? 0.01f * (x + 4.0f) : 1.0f + 0.01f * (x - 4.0f);
  return CURVE == GELU ? x * normal(x).distribution : exact_log(x);
}

template <int CURVE>
__device__ float derivative_at(float at, float g, float slope) {
  if (CURVE == RELU) return at <= 0.0f ? 0.0f : g;
  if (CURVE == TANH) return g * (1.0f - at * at);
  if (CURVE == LOGISTIC) return g * (at * (1.0f - at));
  if (CURVE == EXP) return g * at;
  if (CURVE == LEAKY) return at > 0.0f ? g : g * slope;
  if (CURVE == SINK) return g * (fabsf(at) <= 4.0f ? 0.125f : 0.01f);
  Normal bell = normal(at);
  return CURVE == GELU ? g * (bell.distribution + at * bell.density) : g / at;
}

namespace twin {

template <int CURVE>
TWIN activate(const float* x, float* y, i64 size, float slope) {
  i64 j = 4 * thread_index();
  Quad a = load_quad(x + j, size - j);
  store_quad(y + j, size - j, make_quad([&](int i) { return value_at<CURVE>(a.at[i], slope); }));
}

template <int CURVE>
TWIN derivative(const float* at, const float* g, float* out, i64 size, float slope) {
  i64 j = 4 * thread_index();
  Quad a = load_quad(at + j, size - j), b = load_quad(g + j, size - j);
  store_quad(out + j, size - j, make_quad([&](int i) { return derivative_at<CURVE>(a.at[i], b.at[i], slope); }));
}

}  // namespace twin

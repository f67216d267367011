// Twin: adam.py.
#include "common.cuh"

namespace twin {

TWIN update(float* __restrict__ weight, const float* __restrict__ gradient, float* __restrict__ first,
            float* __restrict__ second, i64 count, float shrink, float decay, float take1, float keep2, float take2,
            float eps, float root, float step) {
  i64 at = 4 * thread_index(), rest = count - at;
  if (rest <= 0) return;
  Quad w = load_quad(weight + at, rest), given = load_quad(gradient + at, rest);
  Quad mean = load_quad(first + at, rest), square = load_quad(second + at, rest);
#pragma unroll
  for (int i = 0; i < 4; i++) {
    float g = decay != 0.0f ? given.at[i] + decay * w.at[i] : given.at[i];
    mean.at[i] += take1 * (g - mean.at[i]), square.at[i] = square.at[i] * keep2 + (take2 * g) * g;
    w.at[i] = w.at[i] * shrink + (step * mean.at[i]) / (sqrtf(square.at[i]) / root + eps);
  }
  store_quad(weight + at, rest, w), store_quad(first + at, rest, mean), store_quad(second + at, rest, square);
}

}  // namespace twin

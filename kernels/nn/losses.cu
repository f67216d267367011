// Twin: losses.py.
#include "batches.cuh"
#include "elementary.cuh"
#include "rows.cuh"

enum Loss { MSE, MAE, BCE, BCE_WITH_LOGITS };

__device__ inline float at_least(float x, float floor) { return x < floor ? floor : x; }

template <int LOSS>
__device__ float term(float x, float y) {
  if (LOSS == MSE) return (x - y) * (x - y);
  if (LOSS == MAE) return fabsf(x - y);
  if (LOSS == BCE) return (y - 1.0f) * at_least(exact_log(1.0f - x), -100.0f) - y * at_least(exact_log(x), -100.0f);
  return (at_least(x, 0.0f) - x * y) + exact_log(1.0f + exact_exp(-fabsf(x)));
}

template <int LOSS>
__device__ float slope(float x, float y) {
  if (LOSS == MSE) return 2.0f * (x - y);
  if (LOSS == MAE) return x > y ? 1.0f : x < y ? -1.0f : 0.0f;
  return LOSS == BCE ? (x - y) / at_least(x * (1.0f - x), 1e-12f) : logistic(x) - y;
}

namespace twin {

template <int LOSS, int CROWD>
TWIN compare(const float* x, const float* targets, const i64* cursor, float* losses, float* gradient, i64 rows,
             i64 width) {
  using Team = Row<CROWD>;
  i64 row = Team::index(), at = row * width;
  if (row >= rows) return;
  bool real = row < Cursor(cursor).valid;
  float total = Team::sum(width, [&](i64 j, i64) {
    Quad a = load_quad(x + at + j, width - j), b = load_quad(targets + at + j, width - j);
    store_quad(gradient + at + j, width - j, make_quad([&](int i) { return real ? slope<LOSS>(a.at[i], b.at[i]) : 0.0f; }));
    return make_quad([&](int i) { return term<LOSS>(a.at[i], b.at[i]); });
  });
  if (Team::member() == 0) losses[row] = real ? total : 0.0f;
}

}  // namespace twin

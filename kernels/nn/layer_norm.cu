// Twin: layer_norm.py.
#include "rows.cuh"

namespace twin {

template <int CROWD>
TWIN normalize(const float* __restrict__ x, const float* __restrict__ scale, const float* __restrict__ shift,
               float* standard, float* inverse, float* y, i64 rows, i64 width, float eps) {
  using Team = Row<CROWD>;
  i64 row = Team::index(), at = row * width;
  if (row >= rows) return;
  auto input = [&](i64 j, i64 = 0) { return load_quad(x + at + j, width - j); };
  float part = 1.0f / float(width), mean = Team::sum(width, input) * part;
  float spread = Team::sum(width, [&](i64 j, i64) {
    Quad a = input(j);
    return make_quad([&](int i) { return (a.at[i] - mean) * (a.at[i] - mean); });
  });
  float factor = 1.0f / sqrtf(spread * part + eps);
  if (Team::member() == 0) inverse[row] = factor;
  Team::each(width, [&](i64 j) {
    Quad a = input(j), gain = load_quad(scale + j, width - j), bias = load_quad(shift + j, width - j);
    Quad shape = make_quad([&](int i) { return (a.at[i] - mean) * factor; });
    store_quad(standard + at + j, width - j, shape);
    store_quad(y + at + j, width - j, make_quad([&](int i) { return shape.at[i] * gain.at[i] + bias.at[i]; }));
  });
}

template <int CROWD>
TWIN derivative(const float* __restrict__ g, const float* __restrict__ scale, const float* __restrict__ standard,
                const float* inverse, float* out, i64 rows, i64 width) {
  using Team = Row<CROWD>;
  i64 row = Team::index(), at = row * width;
  if (row >= rows) return;
  auto scaled = [&](i64 j, i64 = 0) {
    Quad a = load_quad(g + at + j, width - j), gain = scale ? load_quad(scale + j, width - j) : a;
    return scale ? make_quad([&](int i) { return a.at[i] * gain.at[i]; }) : a;
  };
  float part = 1.0f / float(width), factor = inverse[row], mean = Team::sum(width, scaled) * part;
  float dot = part * Team::sum(width, [&](i64 j, i64) {
    Quad h = scaled(j), shape = load_quad(standard + at + j, width - j);
    return make_quad([&](int i) { return h.at[i] * shape.at[i]; });
  });
  Team::each(width, [&](i64 j) {
    Quad h = scaled(j), shape = load_quad(standard + at + j, width - j);
    store_quad(out + at + j, width - j, make_quad([&](int i) { return ((h.at[i] - mean) - shape.at[i] * dot) * factor; }));
  });
}

}  // namespace twin

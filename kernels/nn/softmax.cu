// Twin: softmax.py.
#include "elementary.cuh"
#include "rows.cuh"

namespace twin {

template <int CROWD>
TWIN causal_block(const float* __restrict__ x, const i64* place, float* p, i64 rows, i64 queries, i64 width, float scale) {
  using Team = Row<CROWD>;
  i64 row = Team::index(), at = row * width;
  if (row >= rows) return;
  i64 seen = place ? min(*place + 1, width) : width - queries + peel(row, queries) + 1;
  Held<CROWD> held;
  auto scores = held.become(seen, [&](i64 j, i64) { return load_quad(x + at + j, width - j); });
  float top = held.largest(seen, scores);
  auto raised = held.become(seen, [&](i64 j, i64 turn) {
    Quad a = scores(j, turn);
    return make_quad([&](int i) { return exact_exp((a.at[i] - top) * scale); });
  });
  float inverse = 1.0f / Team::sum(seen, raised);
  held.each(width, [&](i64 j, int turn) {
    Quad e = j < seen ? raised(j, turn) : Quad{};
    store_quad(p + at + j, width - j, make_quad([&](int i) { return j + i < seen ? e.at[i] * inverse : 0.0f; }));
  });
}

template <int CROWD>
TWIN derivative_block(const float* __restrict__ g, const float* __restrict__ p, float* out, i64 rows, i64 queries,
                      i64 width, float scale) {
  using Team = Row<CROWD>;
  i64 row = Team::index(), at = row * width;
  if (row >= rows) return;
  i64 seen = width - queries + peel(row, queries) + 1;
  auto part_of = [&](const float* matrix, i64 j) { return load_quad(matrix + at + j, j < seen ? width - j : 0); };
  float dot = Team::sum(seen, [&](i64 j, i64) {
    Quad a = part_of(g, j), b = part_of(p, j);
    return make_quad([&](int i) { return a.at[i] * b.at[i]; });
  });
  Team::each(width, [&](i64 j) {
    Quad a = part_of(g, j), b = part_of(p, j);
    store_quad(out + at + j, width - j,
               make_quad([&](int i) { return j + i < seen ? (b.at[i] * (a.at[i] - dot)) * scale : 0.0f; }));
  });
}

template <int CROWD>
TWIN causal(const float* x, float* p, i64 rows, i64 width, float scale) {
  causal_block<CROWD>(x, nullptr, p, rows, width, width, scale);
}

template <int CROWD>
TWIN derivative(const float* g, const float* p, float* out, i64 rows, i64 width, float scale) {
  derivative_block<CROWD>(g, p, out, rows, width, width, scale);
}

}  // namespace twin

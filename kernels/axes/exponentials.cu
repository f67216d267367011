// Twin: exponentials.py. A thread writes only what it alone reads, so y may be x.
#include "elementary.cuh"
#include "rows.cuh"

enum Softmax { PLAIN, SAFE, LOG };

namespace twin {

template <int KIND, int CROWD>
TWIN softmax(const float* x, float* y, i64 rows, i64 width, float scale, i64 period, i64 first_seen) {
  using Team = Row<CROWD>;
  i64 row = Team::index(), at = row * width;
  if (row >= rows) return;
  i64 seen = min(width, first_seen + peel(row, period));
  auto scaled = [&](i64 j) {
    Quad a = load_quad(x + at + j, width - j);
    return make_quad([&](int i) { return a.at[i] * scale; });
  };
  int best = -0x7fffffff - 1;
  Team::each(seen, [&](i64 j) {
    Quad z = scaled(j);
#pragma unroll
    for (int i = 0; i < 4; i++)
      if (j + i < seen) best = max(best, ordered(__float_as_int(z.at[i])));
  });
  float top = __int_as_float(ordered(Team::across(best, [](int a, int b) { return max(a, b); })));
  if (KIND == SAFE && top == -infinity()) top = 0.0f;
  float total = Team::sum(seen, [&](i64 j, i64) {
    Quad z = scaled(j);
    return make_quad([&](int i) { return exact_exp(z.at[i] - top); });
  });
  float inverse = total != 0.0f ? 1.0f / total : 0.0f, shift = exact_log(total);
  Team::each(width, [&](i64 j) {
    if (j >= seen) return store_quad(y + at + j, width - j, Quad{});
    Quad z = scaled(j);
    store_quad(y + at + j, width - j, make_quad([&](int i) {
      return j + i >= seen ? 0.0f : KIND == LOG ? (z.at[i] - top) - shift : exact_exp(z.at[i] - top) * inverse;
    }));
  });
}

}  // namespace twin

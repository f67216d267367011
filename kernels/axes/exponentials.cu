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
  Held<CROWD> held;
  auto scaled = held.become(seen, [&](i64 j, i64) {
    Quad a = load_quad(x + at + j, width - j);
    return make_quad([&](int i) { return a.at[i] * scale; });
  });
  float top = held.largest(seen, scaled);
  if (KIND == SAFE && top == -infinity()) top = 0.0f;
  // A logarithm needs the gaps again, and a softmax their powers.
  auto kept = held.become(seen, [&](i64 j, i64 turn) {
    Quad z = scaled(j, turn);
    return make_quad([&](int i) { return KIND == LOG ? z.at[i] - top : exact_exp(z.at[i] - top); });
  });
  float total = Team::sum(seen, [&](i64 j, i64 turn) {
    Quad e = kept(j, turn);
    return make_quad([&](int i) { return KIND == LOG ? exact_exp(e.at[i]) : e.at[i]; });
  });
  float inverse = total != 0.0f ? 1.0f / total : 0.0f, shift = exact_log(total);
  held.each(width, [&](i64 j, int turn) {
    Quad e = j < seen ? kept(j, turn) : Quad{};
    store_quad(y + at + j, width - j,
               make_quad([&](int i) { return j + i >= seen ? 0.0f : KIND == LOG ? e.at[i] - shift : e.at[i] * inverse; }));
  });
}

}  // namespace twin

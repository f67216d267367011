// Twin: cross_entropy.py. A row that fits its threads' registers is read once.
#include "batches.cuh"
#include "elementary.cuh"
#include "rows.cuh"

namespace twin {

template <int CROWD, int TURNS>
TWIN rows(const float* logits, const int* labels, const i64* cursor, float* losses, float* gradient, i64 rows, i64 each,
          i64 columns, float scale) {
  using Team = Row<CROWD>;
  i64 row = Team::index();
  if (row >= rows) return;
  const float* x = logits + row * columns;
  float* out = gradient + row * columns;
  int width = columns, label = labels[row], first = 4 * Team::member();
  if (cursor && row >= Cursor(cursor).valid * each) {
    if (gradient) Team::each(width, [&](i64 j) { store_quad(out + j, width - j, Quad{}); });
    if (first == 0) losses[row] = 0.0f;
    return;
  }
  float correct = first == 0 && label >= 0 && label < width ? x[label] : not_a_number(), top = -infinity();
  Quad held[TURNS ? TURNS : 1];
  // Where every run is whole and aligned, the loads need no branches, and so all are in flight at once.
  bool is_neat = width % 4 == 0 && is_aligned(logits);
  if constexpr (TURNS > 0) {
    if (is_neat) {
#pragma unroll
      for (int turn = 0; turn < TURNS; turn++) held[turn] = Quad::of(x + min(first + 4 * CROWD * turn, width - 4));
    } else {
#pragma unroll
      for (int turn = 0; turn < TURNS; turn++)
        held[turn] = make_quad([&](int i) { return x[min(first + 4 * CROWD * turn + i, width - 1)]; });
    }
#pragma unroll
    for (int i = 0; i < 4 * TURNS; i++) top = fmaxf(top, held[i / 4].at[i % 4]);
    top = Team::across(top, [](float a, float b) { return fmaxf(a, b); });
  } else {
    top = Team::template extreme<true>(x, width);
  }
  auto raised = [&](const Quad& quad) { return make_quad([&](int i) { return exact_exp(quad.at[i] - top); }); };
  float total = Team::template sum<TURNS>(width, [&](i64 j, i64 turn) {
    return TURNS ? held[turn] = raised(held[turn]) : raised(load_quad(x + j, width - j));
  });
  if (first == 0) losses[row] = (top - correct) + exact_log(total);
  if (!gradient) return;
  if (CROWD == 32) __syncwarp();
  float inverse = 1.0f / total;
  auto finish = [&](int j, const Quad& e) {
    store_quad(out + j, width - j, make_quad([&](int i) { return (e.at[i] * inverse - (j + i == label)) * scale; }));
  };
  if constexpr (TURNS > 0) {
#pragma unroll
    for (int turn = 0; turn < TURNS; turn++) finish(first + 4 * CROWD * turn, held[turn]);
  } else {
    Team::each(width, [&](i64 j) { finish(j, raised(load_quad(x + j, width - j))); });
  }
}

}  // namespace twin

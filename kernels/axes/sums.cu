// Twin: sums.py.
#include "rows.cuh"

enum Terms { PLAIN = 0, SQUARES = 1, PRODUCTS = 3 };
constexpr int CHUNK = 8192, GROUP = 32;

template <int TERMS>
__device__ inline float term_of(float x, float other, float centre) {
  return TERMS == PLAIN ? x : (x - centre) * (TERMS == SQUARES ? x - centre : other);
}

namespace twin {

template <int TERMS, int CROWD>
TWIN rows(const float* __restrict__ x, const float* __restrict__ other, const float* centre, float* out, i64 outer,
          i64 length) {
  i64 item = Row<CROWD>::index(), row = item, start = peel(row, (length + CHUNK - 1) / CHUNK) * CHUNK;
  if (row >= outer) return;
  i64 at = row * length + start, count = min(i64(CHUNK), length - start);
  float middle = centre ? centre[row] : 0.0f;
  float total = Row<CROWD>::sum(count, [&](i64 j, i64) {
    Quad a = load_quad(x + at + j, count - j), b = TERMS == PRODUCTS ? load_quad(other + at + j, count - j) : a;
    return make_quad([&](int i) { return term_of<TERMS>(a.at[i], b.at[i], middle); });
  });
  if (Row<CROWD>::member() == 0) out[item] = total;
}

// A thread holds one column's group of slots, so the loads of a turn are all in flight at once.
template <int TERMS, int HELD>
TWIN columns(const float* __restrict__ x, const float* __restrict__ other, const float* centre, float* out, i64 outer,
             i64 length, i64 inner) {
  i64 line = thread_index(), j = peel(line, inner), group = 0, start = 0;
  if (HELD == GROUP)
    group = peel(line, (min(length, i64(SLOTS)) + GROUP - 1) / GROUP), start = peel(line, (length + CHUNK - 1) / CHUNK) * CHUNK;
  if (line >= outer) return;
  float middle = centre ? centre[line * inner + j] : 0.0f, sums[HELD] = {};
  i64 at = (line * length + start + group * GROUP) * inner + j;
  for (int left = min(i64(CHUNK), length - start) - group * GROUP; left > 0; left -= SLOTS, at += SLOTS * inner) {
    float a[HELD], b[HELD];
    i64 place = at;
#pragma unroll
    for (int slot = 0; slot < HELD; slot++) {
      a[slot] = x[place], b[slot] = TERMS == PRODUCTS ? other[place] : 0.0f;
      if (slot + 1 < left) place += inner;
    }
#pragma unroll
    for (int slot = 0; slot < HELD; slot++) sums[slot] += slot < left ? term_of<TERMS>(a[slot], b[slot], middle) : 0.0f;
  }
  out[thread_index()] = full_tree<HELD>([&](int slot) { return sums[slot]; });
}

}  // namespace twin

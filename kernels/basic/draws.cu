// Twin: draws.py.
#include "counter.cuh"

namespace twin {

TWIN uniform(float* out, i64 size, i64 key) {
  i64 i = thread_index();
  if (i < size) out[i] = float(int(draw(key, i) >> 40)) * 0x1p-24f;
}

TWIN dropout(const float* x, float* y, i64 rows, i64 width, i64 pitch, i64 key, i64 below, float scale) {
  i64 row = thread_index(), j = 4 * peel(row, (width + 3) / 4);
  if (row >= rows) return;
  Quad a = load_quad(x + row * width + j, width - j);
  store_quad(y + row * width + j, width - j,
             make_quad([&](int i) { return i64(draw(key, row * pitch + j + i) >> 40) < below ? 0.0f : a.at[i] * scale; }));
}

}  // namespace twin

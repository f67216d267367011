// Twin: augmentation.py.
#include "batches.cuh"
#include "counter.cuh"

namespace twin {

TWIN augment(const float* x, const i64* cursor, float* y, i64 examples, i64 height, i64 width, i64 channels, i64 stream,
             i64 pad) {
  i64 example = thread_index(), j = peel(example, channels), column = peel(example, width), row = peel(example, height);
  if (example >= examples) return;
  Cursor at(cursor);
  auto bits = draw(draw(draw(at.noise, 1ll << 40), stream), at.start + example);
  unsigned places = 2 * pad + 1;
  row += i64(unsigned(bits >> 32) % places) - pad;
  column = pad == 0 && bits >> 63 ? width - 1 - column : column + i64(unsigned(bits) % places) - pad;
  bool inside = row >= 0 && row < height && column >= 0 && column < width;
  y[thread_index()] = inside ? x[((example * height + row) * width + column) * channels + j] : 0.0f;
}

}  // namespace twin

// Twin: dropout.py.
#include "batches.cuh"
#include "counter.cuh"

namespace twin {

TWIN drop(const float* x, const i64* cursor, float* y, i64 examples, i64 width, i64 stream, i64 below, float scale) {
  i64 i = thread_index();
  if (i >= examples * width) return;
  Cursor at(cursor);
  y[i] = i64(draw(draw(at.noise, stream), at.start * width + i) >> 40) < below ? 0.0f : x[i] * scale;
}

}  // namespace twin

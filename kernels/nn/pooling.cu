// Twin: pooling.py.
#include "common.cuh"

namespace twin {

TWIN pool(const float* x, const float* judge, float* y, int* winners, i64 images, i64 height, i64 width, i64 channels,
          i64 out_height, i64 out_width, i64 size, i64 stride) {
  i64 image = thread_index(), j = peel(image, channels), column = peel(image, out_width), row = peel(image, out_height);
  if (image >= images) return;
  i64 origin = image * height * width * channels + j, corner = (row * width + column) * stride, winner = corner;
  float best = judge[origin + corner * channels];
  for (i64 down = 0; down < size; down++)
    for (i64 pixel = corner + down * width; pixel < corner + down * width + size; pixel++) {
      float value = judge[origin + pixel * channels];
      if (value > best || value != value) best = value, winner = pixel;
    }
  y[thread_index()] = x[origin + winner * channels];
  winners[thread_index()] = winner;
}

TWIN unpool(const float* g, const int* winners, float* out, i64 images, i64 height, i64 width, i64 channels,
            i64 out_height, i64 out_width, i64 size, i64 stride) {
  i64 image = thread_index(), j = peel(image, channels);
  int x = peel(image, width), y = peel(image, height), reach = size, step = stride;
  if (image >= images) return;
  float sum = 0.0f;
  for (int row = max(y - reach + step, 0) / step; row < out_height && row * step <= y; row++)
    for (int column = max(x - reach + step, 0) / step; column < out_width && column * step <= x; column++) {
      i64 at = ((image * out_height + row) * out_width + column) * channels + j;
      if (winners[at] == y * width + x) sum += g[at];
    }
  out[thread_index()] = sum;
}

}  // namespace twin

// Twin: padding.py.
#include "common.cuh"

namespace twin {

TWIN pad(const float* x, float* framed, i64 images, i64 height, i64 width, i64 channels, i64 outer_height,
         i64 outer_width, i64 top, i64 left) {
  i64 pixel = thread_index(), j = 4 * peel(pixel, (channels + 3) / 4), image = pixel;
  i64 column = peel(image, outer_width) - left, row = peel(image, outer_height) - top;
  if (image >= images) return;
  i64 near_row = min(max(row, 0ll), height - 1), near_column = min(max(column, 0ll), width - 1);
  const float* source = x + ((image * height + near_row) * width + near_column) * channels + j;
  store_quad(framed + pixel * channels + j, channels - j, load_quad(source, channels - j));
}

TWIN unpad(const float* framed, float* x, i64 images, i64 height, i64 width, i64 channels, i64 outer_height,
           i64 outer_width, i64 top, i64 left) {
  i64 image = thread_index(), j = peel(image, channels), column = peel(image, width), y = peel(image, height);
  if (image >= images) return;
  float sum = 0.0f;
  for (i64 row = y ? y + top : 0; row < (y < height - 1 ? y + top + 1 : outer_height); row++)
    for (i64 place = column ? column + left : 0; place < (column < width - 1 ? column + left + 1 : outer_width); place++)
      sum += framed[((image * outer_height + row) * outer_width + place) * channels + j];
  x[thread_index()] = sum;
}

}  // namespace twin

// Twin: windows.py.
#include "common.cuh"

namespace twin {

TWIN largest(const float* __restrict__ x, const int* __restrict__ down, const int* __restrict__ across, float* y,
             i64* winners, i64 outer, i64 height, i64 width, i64 out_height, i64 out_width, i64 inner, i64 down_size,
             i64 across_size) {
  i64 image = thread_index(), j = peel(image, inner), column = peel(image, out_width), row = peel(image, out_height);
  if (image >= outer) return;
  x += image * height * width * inner + j;
  i64 winner = down[down[row]] * width + across[across[column]];
  float best = x[winner * inner];
  for (int one = down[row]; one < down[row + 1]; one++)
    for (int other = across[column]; other < across[column + 1]; other++) {
      i64 pixel = down[one] * width + across[other];
      float value = x[pixel * inner];
      if (value > best || value != value) best = value, winner = pixel;
    }
  y[thread_index()] = best, winners[thread_index()] = winner;
}

TWIN to_winners(const float* __restrict__ g, const int* __restrict__ down, const int* __restrict__ across,
                const i64* __restrict__ winners, float* out, i64 outer, i64 height, i64 width, i64 out_height,
                i64 out_width, i64 inner, i64 down_size, i64 across_size) {
  i64 image = thread_index(), j = peel(image, inner), column = peel(image, width), row = peel(image, height);
  if (image >= outer) return;
  float sum = 0.0f;
  for (int one = down[row]; one < down[row + 1]; one++)
    for (int other = across[column]; other < across[column + 1]; other++) {
      i64 at = ((image * out_height + down[one]) * out_width + across[other]) * inner + j;
      if (winners[at] == row * width + column) sum += g[at];
    }
  out[thread_index()] = sum;
}

}  // namespace twin

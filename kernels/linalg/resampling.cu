// Twin: resampling.py.
#include "common.cuh"

namespace twin {

TWIN resample(const float* x, const int* starts, const int* places, const float* weights, float* y, i64 outer,
              i64 length, i64 out_length, i64 inner, i64 taps) {
  i64 line = thread_index(), j = peel(line, inner), output = peel(line, out_length);
  if (line >= outer) return;
  float sum = 0.0f;
  for (int tap = starts[output]; tap < starts[output + 1]; tap++)
    sum = fmaf(weights[tap], x[(line * length + places[tap]) * inner + j], sum);
  y[thread_index()] = sum;
}

}  // namespace twin

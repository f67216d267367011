// Twin: columns.py.
#include "batches.cuh"

enum Term { PLAIN, PRODUCT, SPREAD };

namespace twin {

template <int TERM>
TWIN column_sums(const float* __restrict__ x, const float* __restrict__ other, const i64* cursor, float* out,
                 i64 shards, i64 examples, i64 each, i64 pieces, i64 width) {
  constexpr int AHEAD = 16;
  i64 shard = thread_index(), j = peel(shard, width), piece = peel(shard, pieces), rows = examples * each;
  if (shard >= shards) return;
  i64 length = rows + pieces - 1, real = Cursor(cursor).real_examples(shard, examples) * each;
  peel(length, pieces);
  float sum = 0.0f, mean = TERM == SPREAD ? other[shard * width + j] * (1.0f / float(max(real, 1ll))) : 0.0f;
  i64 at = (shard * rows + piece * length) * width + j;
  // The loads of several rows are in flight while the chain takes them in order.
  for (i64 left = min(length, real - piece * length); left > 0; left -= AHEAD, at += AHEAD * width) {
    float a[AHEAD], b[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD; i++) {
      a[i] = i < left ? x[at + i * width] : 0.0f;
      b[i] = i < left && TERM == PRODUCT ? other[at + i * width] : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < AHEAD; i++)
      if (i < left) sum = TERM == PLAIN ? sum + a[i] : TERM == PRODUCT ? fmaf(a[i], b[i], sum) : fmaf(a[i] - mean, a[i] - mean, sum);
  }
  out[thread_index()] = sum;
}

TWIN resume_sums(const float* __restrict__ x, float* out, i64 pieces, i64 width, i64 length, i64 start, i64 count) {
  i64 piece = thread_index(), j = peel(piece, width);
  i64 first = max(piece * length, start), end = min((piece + 1) * length, start + count);
  if (first >= end) return;
  float sum = first > piece * length ? out[thread_index()] : 0.0f;
#pragma unroll 16
  for (i64 row = first; row < end; row++) sum += x[(row - start) * width + j];
  out[thread_index()] = sum;
}

TWIN affine(const float* x, const float* scale, const float* shift, float* y, i64 rows, i64 width) {
  i64 i = thread_index(), row = i, j = peel(row, width);
  if (row < rows) y[i] = x[i] * (scale ? scale[j] : 1.0f) + (shift ? shift[j] : -0.0f);
}

}  // namespace twin

// Twin: batches.py. One block gathers one row.
#include "batches.cuh"
#include "counter.cuh"

template <typename Source, typename Target, typename Convert>
__device__ void gather(const Source* data, Cursor cursor, Target* out, i64 examples, i64 width, Convert convert) {
  i64 row = blockIdx.x;
  bool real = row < cursor.valid;
  const Source* source = data + (real ? shuffled(cursor.key, cursor.start + row, examples) * width : 0);
  for (i64 j = threadIdx.x; j < width; j += THREADS) out[row * width + j] = real ? convert(source[j], j) : Target(0);
}

#define GATHER_INPUTS(NAME, TYPE)                                                                            \
  KERNEL NAME(const TYPE* data, const float* shift, const float* scale, const Cursor* cursor, float* out,    \
              i64 examples, i64 rows, i64 width) {                                                           \
    gather(data, *cursor, out, examples, width, [=](float x, i64 j) { return (x - shift[j]) * scale[j]; }); \
  }

GATHER_INPUTS(gather_uint8, unsigned char)
GATHER_INPUTS(gather_float32, float)

KERNEL gather_words(const int* data, const Cursor* cursor, int* out, i64 examples, i64 rows, i64 width) {
  gather(data, *cursor, out, examples, width, [](int word, i64) { return word; });
}

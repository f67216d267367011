// Twin: batches.py. One block gathers one row.
#include "batches.cuh"
#include "counter.cuh"

template <int SOURCE>
__device__ float element(const unsigned char* data, i64 at) {
  if (SOURCE == 0) return reinterpret_cast<const float*>(data)[at];
  if (SOURCE == 1) return data[at];
  if (SOURCE == 2) return reinterpret_cast<const unsigned short*>(data)[at];
  return SOURCE == 3 ? float(reinterpret_cast<const int*>(data)[at]) : float(reinterpret_cast<const i64*>(data)[at]);
}

template <int SOURCE, typename Target, typename Convert>
__device__ void gather(const unsigned char* __restrict__ data, Cursor cursor, Target* __restrict__ out, i64 examples,
                       i64 stride, i64 width, Convert convert) {
  i64 row = blockIdx.x;
  if (threadIdx.x >= width) return;
  bool real = row < cursor.valid;
  i64 at = real ? shuffled(cursor.key, cursor.start + row, examples) * stride : 0;
#pragma unroll 4
  for (i64 j = threadIdx.x; j < width; j += THREADS)
    out[row * width + j] = real ? convert(element<SOURCE>(data, at + j), j) : Target(0);
}

namespace twin {

template <int SOURCE>
TWIN gather_floats(const unsigned char* data, const i64* cursor, const float* __restrict__ shift,
                   const float* __restrict__ scale, float* out, i64 examples, i64 stride, i64 rows, i64 width) {
  gather<SOURCE>(data, Cursor(cursor), out, examples, stride, width,
                 [=](float x, i64 j) { return shift ? (x - shift[j]) * scale[j] : x; });
}

template <int SOURCE>
TWIN gather_labels(const unsigned char* data, const i64* cursor, int* out, i64 examples, i64 stride, i64 rows,
                   i64 width) {
  gather<SOURCE>(data, Cursor(cursor), out, examples, stride, width, [](float x, i64) { return int(x); });
}

TWIN weigh(const float* x, const i64* cursor, float* out, i64 shards, i64 examples, i64 width, i64 stride) {
  i64 shard = thread_index(), j = peel(shard, width);
  if (shard < shards) out[shard * width + j] = x[shard * stride + j] * float(Cursor(cursor).real_examples(shard, examples));
}

TWIN next_order(i64* script, i64* order, i64 orders, i64 words) {
  i64 calls = script[0];
  __syncwarp();
  for (int j = threadIdx.x; j < words; j += 32) order[j] = script[1 + unsigned(calls) % unsigned(orders) * words + j];
  if (threadIdx.x == 0) script[0] = calls + 1;
}

TWIN skip_rows(const i64* cursor, i64* out, i64 each, i64 skipped) {
  for (int word = 0; word < 4; word++) out[word] = cursor[word];
  out[2] = max(0ll, Cursor(cursor).valid * each - skipped);
}

}  // namespace twin

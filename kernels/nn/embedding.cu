// Twin: embedding.py.
#include "common.cuh"

__device__ inline i64 id_of(float id, i64 vocabulary) { return id >= 0.0f && id < float(vocabulary) ? i64(id) : -1; }

namespace twin {

TWIN look_up(const float* ids, const float* table, float* y, i64 count, i64 vocabulary, i64 width) {
  i64 place = thread_index(), j = 4 * peel(place, (width + 3) / 4);
  if (place >= count) return;
  i64 id = id_of(ids[place], vocabulary);
  store_quad(y + place * width + j, width - j, load_quad(table + id * width + j, id < 0 ? 0 : width - j, not_a_number()));
}

// A warp takes 128 columns of one id's row, and tests 32 places at a time.
TWIN collect(const float* __restrict__ ids, const float* __restrict__ g, float* out, i64 shards, i64 count, i64 pieces,
             i64 vocabulary, i64 width) {
  int lane = threadIdx.x % 32;
  i64 row = thread_index() / 32, j = 128 * peel(row, (width + 127) / 128) + 4 * lane;
  i64 shard = row, id = peel(shard, vocabulary), piece = peel(shard, pieces), length = (count + pieces - 1) / pieces;
  if (shard >= shards) return;
  i64 end = shard * count + min((piece + 1) * length, count);
  Quad sum = {};
  for (i64 first = shard * count + piece * length; first < end; first += 32) {
    unsigned hits = __ballot_sync(WARP, first + lane < end && id_of(ids[first + lane], vocabulary) == id);
    for (; hits; hits &= hits - 1) {
      Quad term = load_quad(g + (first + __ffs(hits) - 1) * width + j, width - j);
      sum = make_quad([&](int i) { return sum.at[i] + term.at[i]; });
    }
  }
  store_quad(out + row * width + j, width - j, sum);
}

}  // namespace twin

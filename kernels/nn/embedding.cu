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

// A warp takes 512 columns of one id's row, and tests 128 places at a time. The grid's later warps idle.
TWIN collect(const float* __restrict__ ids, const float* __restrict__ g, float* out, i64 shards, i64 count, i64 pieces,
             i64 vocabulary, i64 width) {
  constexpr int RUNS = 4, AHEAD = 4;
  int lane = threadIdx.x % 32;
  i64 row = thread_index() / 32, j = 128 * RUNS * peel(row, (width + 128 * RUNS - 1) / (128 * RUNS)) + 4 * lane;
  i64 shard = row, id = peel(shard, vocabulary), piece = peel(shard, pieces), length = (count + pieces - 1) / pieces;
  if (shard >= shards) return;
  i64 end = shard * count + min((piece + 1) * length, count);
  float wanted = id;
  Quad sums[RUNS] = {};
  for (i64 first = shard * count + piece * length; first < end; first += 32 * AHEAD) {
    int left = min(end - first, i64(32 * AHEAD));
    float found[AHEAD];
    bool is_found = false;
#pragma unroll
    for (int i = 0; i < AHEAD; i++) {
      found[i] = lane + 32 * i < left ? (ids + first + lane)[32 * i] : -1.0f;
      is_found |= found[i] - wanted >= 0.0f && found[i] - wanted < 1.0f;
    }
    if (!__ballot_sync(WARP, is_found)) continue;
#pragma unroll
    for (int i = 0; i < AHEAD; i++)
      for (unsigned hits = __ballot_sync(WARP, id_of(found[i], vocabulary) == id); hits; hits &= hits - 1) {
        const float* terms = g + (first + 32 * i + __ffs(hits) - 1) * width + j;
#pragma unroll
        for (int run = 0; run < RUNS; run++) {
          Quad term = load_quad(terms + 128 * run, width - j - 128 * run);
          sums[run] = make_quad([&](int e) { return sums[run].at[e] + term.at[e]; });
        }
      }
  }
#pragma unroll
  for (int run = 0; run < RUNS; run++) store_quad(out + row * width + j + 128 * run, width - j - 128 * run, sums[run]);
}

}  // namespace twin

// Twin: attention.py. A warp takes 16 own tokens, and meets the others a tile at a time.
// Lane 4 g + t has own tokens g and g + 8, and of each tile of others, the 16 from 16 t on.
#include "tensor_cores.cuh"
#include "counter.cuh"
#include "sums.cuh"

enum Sweep { OUTPUT, QUERIES, KEYS, VALUES };
constexpr int TILE = 64, RUN = 16;

__device__ inline float weight_of(float x) {
  float power = x * 1.44269502f, shifted = power + 12583039.0f, r = power - (shifted - 12583039.0f);
  float p = fmaf(fmaf(fmaf(fmaf(0.009582853f, r, 0.055906426f), r, 0.24024099f), r, 0.69312418f), r, 1.0f);
  return power < -60.0f ? 0.0f : p * __int_as_float(unsigned(__float_as_int(shifted)) << 23);
}

// A tile of tokens.py, as one lane reads it.
template <int PITCH>
struct Tokens {
  static constexpr int PLANE_WORDS = TILE * PITCH / 4, WORDS = PITCH / 16;
  const int *by_token, *by_feature, *floats;

  __device__ static Tokens of(const int* all, i64 tile) {
    const int* words = all + tile * TILE * (PITCH + 2);
    return {words, words + 2 * PLANE_WORDS, words + 4 * PLANE_WORDS};
  }

  __device__ const float* scales() const { return reinterpret_cast<const float*>(floats); }
  __device__ const float* dots() const { return scales() + TILE; }

  __device__ Codes<WORDS> token(int place) const {
    return Codes<WORDS>::at(by_token + (4 * place + threadIdx.x % 4) * WORDS, PLANE_WORDS);
  }

  __device__ Codes<4> features(int first) const {
    return Codes<4>::at(by_feature + first * RUN + threadIdx.x % 32 * 4, PLANE_WORDS);
  }

  // Calls visit(own, other, T) for this lane's 2 x 16 pairs.
  template <typename Visit>
  __device__ void meet(const Codes<WORDS> (&own)[2], Visit visit) const {
    int column = threadIdx.x % 32 / 4;
#pragma unroll
    for (int j = 0; j < RUN; j += 2) {
      float sums[4];
      sums_of(sums, own, token(column / 2 * RUN + j + column % 2));
#pragma unroll
      for (int e = 0; e < 4; e++) visit(e / 2, j + e % 2, sums[e]);
    }
  }
};

// What a sweep reads of one tile of others: those that give the scores, their partners, and what is known
// of them as queries.
template <int PITCH>
struct Others {
  Tokens<PITCH> scored, partner;
  const float* known;
};

#if GENERATION == 90

// The copy engine brings the next tile to shared memory while the warps work on this one.
template <int SWEEP, int PITCH>
struct Window {
  static constexpr bool IS_SCORES_GRADIENT = SWEEP == QUERIES || SWEEP == KEYS;
  static constexpr int CODES = 2 * Tokens<PITCH>::PLANE_WORDS, FLOATS = (2 + IS_SCORES_GRADIENT) * CODES, STAGE = FLOATS + 6 * TILE;
  unsigned turn = 0;

  __device__ static Arrival& arrival(unsigned turn) {
    __shared__ Arrival arrivals[2];
    return arrivals[turn % 2];
  }

  __device__ static void fetch(unsigned turn, Others<PITCH> tile) {
    int* words = dynamic_shared() + turn % 2 * STAGE;
    arrival(turn).expect(4 * (STAGE - (SWEEP <= QUERIES) * 2 * TILE));
    arrival(turn).copy(words, tile.scored.by_token, 4 * (FLOATS - CODES));
    arrival(turn).copy(words + FLOATS - CODES, IS_SCORES_GRADIENT ? tile.partner.by_token : tile.partner.by_feature, 4 * CODES);
    arrival(turn).copy(words + FLOATS, tile.scored.floats, 8 * TILE);
    arrival(turn).copy(words + FLOATS + 2 * TILE, tile.partner.floats, 8 * TILE);
    if (SWEEP > QUERIES) arrival(turn).copy(words + FLOATS + 4 * TILE, reinterpret_cast<const int*>(tile.known), 8 * TILE);
  }

  // `source(first)` gives a tile where it lies.
  template <typename Source>
  __device__ Others<PITCH> at(int first, int end, Source source) {
    if (turn == 0 && threadIdx.x == 0) arrival(0).set_up(1), arrival(1).set_up(1), fetch(0, source(first));
    __syncthreads();
    if (first + TILE < end && threadIdx.x == turn % 4 * 32) fetch(turn + 1, source(first + TILE));
    arrival(turn).wait(turn / 2 % 2);
    __syncwarp();
    const int *words = dynamic_shared() + turn++ % 2 * STAGE, *partner = words + FLOATS - CODES, *floats = words + FLOATS;
    return {{words, words + CODES, floats}, {partner, partner, floats + 2 * TILE}, reinterpret_cast<const float*>(floats + 4 * TILE)};
  }
};

#else

// Warps read through the cache.
template <int SWEEP, int PITCH>
struct Window {
  template <typename Source>
  __device__ Others<PITCH> at(int first, int, Source source) { return source(first); }
};

#endif

// This lane's floats, of a line with one for each token of a tile.
__device__ inline Run<RUN> run_of(const float* line) { return Run<RUN>::of(line + threadIdx.x % 4 * RUN); }

template <typename Visit>
__device__ inline void each_pair(Visit visit) {
#pragma unroll
  for (int i = 0; i < 2; i++)
#pragma unroll
    for (int j = 0; j < RUN; j++) visit(i, j);
}

namespace twin {

// With IS_BARE, there is neither a mask nor dropout.
template <int SWEEP, int PITCH, int IS_BARE>
TWIN sweep(const int* __restrict__ q, const int* __restrict__ k, const int* __restrict__ v, const int* __restrict__ g,
           const float* __restrict__ mask, const i64* place, const float* __restrict__ known, float* found, float* out,
           i64, i64 examples, i64 heads, i64 queries, i64 keys, i64 depth, i64, float scale, i64 is_causal, i64 key,
           i64 below, float boost, i64 out_example, i64 out_head, i64 out_token, i64 mask_example, i64 mask_head,
           i64 mask_token, i64 mask_key) {
  constexpr bool BY_QUERY = SWEEP <= QUERIES, IS_SCORES_GRADIENT = SWEEP == QUERIES || SWEEP == KEYS;
  using Tile = Tokens<PITCH>;
  int owns = BY_QUERY ? queries : keys, others = BY_QUERY ? keys : queries, lead = is_causal ? (place ? *place : 0) : keys;
  int own_tiles = (owns + TILE - 1) / TILE, other_tiles = (others + TILE - 1) / TILE;
  // A head's tiles run together, and those that meet the most others start first.
  int matrix = blockIdx.x / own_tiles, turn = blockIdx.x % own_tiles, start = (BY_QUERY ? own_tiles - 1 - turn : turn) * TILE;
  int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, example = matrix / int(heads), head = matrix % int(heads);
  i64 item = i64(matrix) * own_tiles + start / TILE;

  Tile own = Tile::of(BY_QUERY ? q : k, item), second = Tile::of(BY_QUERY ? g : v, item);
  Codes<Tile::WORDS> codes[2], second_codes[2];
  float scales[2], second_scales[2], tops[2], inverses[2], dots[2], runs[2] = {}, totals[PITCH / 8][4] = {};
#pragma unroll
  for (int i = 0; i < 2; i++) {
    int token = row + 8 * i;
    codes[i] = own.token(token), scales[i] = own.scales()[token] * (BY_QUERY ? scale : 1.0f), tops[i] = -3.40282347e38f;
    if (IS_SCORES_GRADIENT) second_codes[i] = second.token(token), second_scales[i] = second.scales()[token];
    if (SWEEP == QUERIES)
      tops[i] = known[2 * item * TILE + token], inverses[i] = known[(2 * item + 1) * TILE + token], dots[i] = second.dots()[token];
  }

  int end = BY_QUERY ? min(others, min(start + TILE, owns) + lead) : others;
  auto source = [&](int first) {
    i64 tile = i64(matrix) * other_tiles + first / TILE;
    return Others<PITCH>{Tile::of(BY_QUERY ? k : q, tile), Tile::of(BY_QUERY ? v : g, tile), known + 2 * tile * TILE};
  };
  Window<SWEEP, PITCH> window;
  for (int first = BY_QUERY ? 0 : max(0, start - lead) / TILE * TILE; first < end; first += TILE) {
    const Others<PITCH> tile = window.at(first, end, source);
    const Tile &other = tile.scored, &partner = tile.partner;
    auto query_of = [&](int i, int j) { return BY_QUERY ? start + row + 8 * i : first + int(threadIdx.x % 4) * RUN + j; };
    auto key_of = [&](int i, int j) { return BY_QUERY ? first + int(threadIdx.x % 4) * RUN + j : start + row + 8 * i; };
    auto exists = [&](int i, int j) { return query_of(i, j) < int(queries) && key_of(i, j) < int(keys); };

    float w[2][RUN] = {}, shrinks[2] = {1.0f, 1.0f};
    if (!IS_BARE && mask) {
      const float* shifts = mask + example * mask_example + head * mask_head;
      each_pair([&](int i, int j) { w[i][j] = exists(i, j) ? shifts[query_of(i, j) * mask_token + key_of(i, j) * mask_key] : 0.0f; });
    }
    Run<RUN> theirs = run_of(other.scales());
    other.meet(codes, [&](int i, int j, float sum) {
      w[i][j] = BY_QUERY ? fmaf(sum * scales[i], theirs.at[j], w[i][j]) : fmaf(sum * (theirs.at[j] * scale), scales[i], w[i][j]);
    });
    if (start + TILE > owns || first + TILE > others || (BY_QUERY ? first - start : start - first) + TILE - 1 > lead)
      each_pair([&](int i, int j) { w[i][j] = exists(i, j) && key_of(i, j) <= query_of(i, j) + lead ? w[i][j] : -infinity(); });

    if (SWEEP == OUTPUT) {
#pragma unroll
      for (int i = 0; i < 2; i++) {
        float top = tops[i];
#pragma unroll
        for (int j = 0; j < RUN; j++) top = fmaxf(top, w[i][j]);
        top = across_four(top, [](float a, float b) { return fmaxf(a, b); });
        shrinks[i] = weight_of(tops[i] - top), tops[i] = top, runs[i] *= shrinks[i];
      }
      each_pair([&](int i, int j) { runs[i] += w[i][j] = weight_of(w[i][j] - tops[i]); });
    } else if (BY_QUERY) {
      each_pair([&](int i, int j) { w[i][j] = weight_of(w[i][j] - tops[i]) * inverses[i]; });
    } else {
      Run<RUN> their_tops = run_of(tile.known), their_inverses = run_of(tile.known + TILE);
      each_pair([&](int i, int j) { w[i][j] = weight_of(w[i][j] - their_tops.at[j]) * their_inverses.at[j]; });
    }

    unsigned dropped = 0;
    if (!IS_BARE && below) {
#pragma unroll 4
      for (int e = 0; e < 2 * RUN; e++)
        dropped |= unsigned(i64(draw(key, (matrix * queries + query_of(e / RUN, e % RUN)) * keys + key_of(e / RUN, e % RUN)) >> 40) < below) << e;
    }
    auto kept = [&](int i, int j) { return IS_BARE ? 1.0f : dropped >> (i * RUN + j) & 1 ? 0.0f : boost; };
    Run<RUN> partners = run_of(partner.scales());
    if (IS_SCORES_GRADIENT) {
      Run<RUN> their_dots = run_of(partner.dots());
      partner.meet(second_codes, [&](int i, int j, float sum) {
        float change = (BY_QUERY ? (sum * second_scales[i]) * partners.at[j] : (sum * partners.at[j]) * second_scales[i]) * kept(i, j);
        float folded = (w[i][j] * (change - (BY_QUERY ? dots[i] : their_dots.at[j]))) * (theirs.at[j] * scale);
        w[i][j] = w[i][j] == 0.0f ? 0.0f : folded;
      });
    } else {
      each_pair([&](int i, int j) { w[i][j] = w[i][j] == 0.0f ? 0.0f : (w[i][j] * kept(i, j)) * partners.at[j]; });
    }

    Codes<4> weights[2];
    float steps[2];
#pragma unroll
    for (int i = 0; i < 2; i++) {
      Scale step = Scale::of(w[i]);
      weights[i] = Codes<4>::of(w[i], step.inverse, threadIdx.x % 4 * RUN), steps[i] = step.scale;
    }
#pragma unroll
    for (int n = 0; n < PITCH / 8; n++) {
      float sums[4];
      sums_of(sums, weights, (IS_SCORES_GRADIENT ? other : partner).features(8 * n));
#pragma unroll
      for (int e = 0; e < 4; e++) totals[n][e] = fmaf(sums[e], steps[e / 2], totals[n][e] * shrinks[e / 2]);
    }
  }

#pragma unroll
  for (int i = 0; i < 2; i++) {
    int token = row + 8 * i, first = threadIdx.x % 4 * 2;
    float factor = 1.0f;
    if (SWEEP == OUTPUT) {
      float total = across_four(runs[i], [](float a, float b) { return a + b; });
      factor = total == 0.0f ? 0.0f : 1.0f / total;
      if (first == 0) found[2 * item * TILE + token] = tops[i], found[(2 * item + 1) * TILE + token] = factor;
    }
    float* target = out + example * out_example + head * out_head + (start + token) * out_token + first;
    int real = start + token < owns ? depth - first : 0;
#pragma unroll
    for (int j = 0; j < PITCH / 4; j++)
      if (j / 2 * 8 + j % 2 < real) target[j / 2 * 8 + j % 2] = totals[j / 2][2 * i + j % 2] * factor;
  }
}

}  // namespace twin

// Twin: tokens.py, which has the layout. A block makes one tile, and four threads share a token.
#include "codes.cuh"

constexpr int TILE = 64;

namespace twin {

template <int PITCH>
TWIN encode(const float* __restrict__ x, const float* __restrict__ partner, int* __restrict__ out, i64 examples,
            i64 heads, i64 tokens, i64 depth, i64 pitch, i64 x_example, i64 x_head, i64 x_token,
            i64 partner_example, i64 partner_head, i64 partner_token) {
  constexpr int EACH = PITCH / 4, WORDS = EACH / 4, PLANE_WORDS = TILE * PITCH / 4;
  __shared__ __align__(16) unsigned char turned[2][PITCH][TILE];
  int token = threadIdx.x / 4, first = threadIdx.x % 4 * EACH, *tile = out + i64(blockIdx.x) * TILE * (PITCH + 2);
  i64 example = blockIdx.x, place = peel(example, (tokens + TILE - 1) / TILE) * TILE + token, head = peel(example, heads);
  int real = place < tokens ? depth - first : 0;
  x += example * x_example + head * x_head + place * x_token + first;
  float values[EACH], dot = 0.0f;
#pragma unroll
  for (int j = 0; j < EACH; j += 4) {
    Quad quad = load_quad(x + j, real - j);
#pragma unroll
    for (int i = 0; i < 4; i++) values[j + i] = quad.at[i];
  }
  if (partner) {
    partner += example * partner_example + head * partner_head + place * partner_token + first;
#pragma unroll
    for (int j = 0; j < EACH; j += 4) {
      Quad quad = load_quad(partner + j, real - j);
#pragma unroll
      for (int i = 0; i < 4; i++) dot = j + i < real ? fmaf(values[j + i], quad.at[i], dot) : dot;
    }
  }
  dot = across_four(dot, [](float a, float b) { return a + b; });
  Scale scale = Scale::of(values);
  Codes<WORDS> codes = Codes<WORDS>::of(values, scale.inverse, first);
#pragma unroll
  for (int j = 0; j < EACH; j++)
    turned[0][first + j][token] = codes.hi.at[j / 4] >> j % 4 * 8, turned[1][first + j][token] = codes.lo.at[j / 4] >> j % 4 * 8;
  __syncthreads();

  codes.to(tile + threadIdx.x * WORDS, PLANE_WORDS);
  Codes<WORDS>::at(reinterpret_cast<const int*>(turned) + threadIdx.x * WORDS, PLANE_WORDS)
      .to(tile + 2 * PLANE_WORDS + threadIdx.x * WORDS, PLANE_WORDS);
  if (first == 0) tile[4 * PLANE_WORDS + token] = __float_as_int(scale.scale), tile[4 * PLANE_WORDS + TILE + token] = __float_as_int(dot);
}

}  // namespace twin

// Scales and codes. Twin: codes.py, which explains them.
#pragma once
#include "common.cuh"

constexpr int BLOCK = 128;

__device__ inline int magnitude(float x) { return __float_as_int(x) & 0x7fffffff; }

// Four neighbouring threads share a row, here and in a tensor core's fragments.
template <typename T, typename Combine>
__device__ inline T across_four(T value, Combine combine) {
  value = combine(value, __shfl_xor_sync(WARP, value, 1));
  return combine(value, __shfl_xor_sync(WARP, value, 2));
}

struct Scale {
  float scale, inverse;

  // Of the block whose values the four threads hold.
  template <int COUNT>
  __device__ static Scale of(const float (&values)[COUNT]) {
    int top = 0;
#pragma unroll
    for (int i = 0; i < COUNT; i++) top = max(top, magnitude(values[i]));
    top = across_four(top, [](int a, int b) { return max(a, b); });
    if (top < (127 - 100) << 23) return {};
    float size = top < 0x7f800000 ? __int_as_float(top) : not_a_number();
    return {size / 2032.0f, 32512.0f / size};
  }
};

// Words in memory that one or two instructions move.
template <int WORDS>
struct alignas(WORDS < 4 ? 4 * WORDS : 16) Words {
  unsigned at[WORDS];

  __device__ static Words of(const int* address) { return *reinterpret_cast<const Words*>(address); }
  __device__ void to(int* address) const { *reinterpret_cast<Words*>(address) = *this; }
};

// Four codes a word.
template <int WORDS>
struct Codes {
  Words<WORDS> hi, lo;

  __device__ static Codes at(const int* hi, int plane) { return {Words<WORDS>::of(hi), Words<WORDS>::of(hi + plane)}; }
  __device__ void to(int* place, int plane) const { hi.to(place), lo.to(place + plane); }

  // `first` is the first value's place in its block.
  __device__ static Codes of(const float* values, float inverse, int first) {
    Codes codes;
#pragma unroll
    for (int word = 0; word < WORDS; word++) {
      unsigned bits[4];
#pragma unroll
      for (int i = 0; i < 4; i++) {
        float x = values[4 * word + i];
        unsigned hashed = (unsigned(__float_as_int(x)) + first + 4 * word + i) * 0x9e3779b1u;
        float dither = __int_as_float(hashed >> 9 | 0x3f800000) - 1.5f;
        bits[i] = __float_as_int(fmaf(x, inverse, dither) + 12583040.0f);
      }
      unsigned early = __byte_perm(bits[0], bits[1], 0x5140), late = __byte_perm(bits[2], bits[3], 0x5140);
      codes.hi.at[word] = __byte_perm(early, late, 0x7632);
      codes.lo.at[word] = __byte_perm(early, late, 0x5410) ^ 0x80808080;
    }
    return codes;
  }
};

// See bricks.py. All of these count words.
constexpr int BRICK_ROWS = 64, CHUNK = 32, PLANE = 256, GROUP = 512, SCALES = 4096, BRICK = SCALES + BRICK_ROWS;

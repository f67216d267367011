// Types and index helpers. NVRTC has no standard headers.
#pragma once

using i64 = long long;
using u64 = unsigned long long;

// A kernel's twin, in the namespace `twin`. nvrtc.py writes its entry point from the manifest.
#define TWIN __device__ __forceinline__ void

constexpr int THREADS = 256;
constexpr unsigned WARP = 0xffffffffu;

__device__ inline i64 thread_index() { return blockIdx.x * i64(blockDim.x) + threadIdx.x; }
__device__ inline float infinity() { return __int_as_float(0x7f800000); }
__device__ inline float not_a_number() { return __int_as_float(0x7fc00000); }
__device__ inline bool is_finite(float x) { return fabsf(x) < infinity(); }
__device__ inline bool is_aligned(const void* address) { return u64(address) % 16 == 0; }

// Divide `index` by `count`, and return the remainder. 64-bit division is slow, and seldom needed.
__device__ inline i64 peel(i64& index, i64 count) {
  i64 quotient = (index | count) >> 32 ? index / count : unsigned(index) / unsigned(count);
  i64 rest = index - quotient * count;
  index = quotient;
  return rest;
}

// N neighbours in memory, of which one instruction moves up to four.
template <int N>
struct alignas(N < 4 ? 4 * N : 16) Run {
  float at[N];

  __device__ static Run of(const float* address) { return *reinterpret_cast<const Run*>(address); }
  __device__ void to(float* address) const { *reinterpret_cast<Run*>(address) = *this; }
};
using Quad = Run<4>;

// The first `count` of four neighbours, at any alignment. The others read as `absent`.
__device__ inline Quad load_quad(const float* address, i64 count, float absent = 0.0f) {
  if (count >= 4 && is_aligned(address)) return Quad::of(address);
  Quad quad;
#pragma unroll
  for (int i = 0; i < 4; i++) quad.at[i] = i < count ? address[i] : absent;
  return quad;
}

__device__ inline void store_quad(float* address, i64 count, const Quad& quad) {
  if (count >= 4 && is_aligned(address)) return quad.to(address);
#pragma unroll
  for (int i = 0; i < 4; i++)
    if (i < count) address[i] = quad.at[i];
}

template <typename Element>
__device__ inline Quad make_quad(Element element) {
  return {{element(0), element(1), element(2), element(3)}};
}

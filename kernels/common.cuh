// Types and index helpers. NVRTC has no standard headers.
#pragma once

using i64 = long long;
using u64 = unsigned long long;

#define KERNEL extern "C" __global__ void

constexpr int THREADS = 256;
constexpr unsigned WARP = 0xffffffffu;

__device__ inline i64 thread_index() { return blockIdx.x * i64(blockDim.x) + threadIdx.x; }
__device__ inline float infinity() { return __int_as_float(0x7f800000); }
__device__ inline bool is_finite(float x) { return fabsf(x) < infinity(); }

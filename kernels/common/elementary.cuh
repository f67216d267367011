// Elementary functions. Twin: elementary.py, which explains them.
#pragma once
#include "common.cuh"

constexpr float LN2_HIGH = 0.693359375f, LN2_LOW = -2.12194442e-4f;

__device__ inline float exact_exp(float x) {
  constexpr float ROUNDER = 12582912.0f;
  x = x < -104.0f ? -104.0f : x;
  x = x > 89.0f ? 89.0f : x;
  float shifted = fmaf(x, 1.44269502f, ROUNDER);
  float n = shifted - ROUNDER;
  float r = fmaf(n, -LN2_LOW, fmaf(n, -LN2_HIGH, x));
  float p = fmaf(1.0f / 5040.0f, r, 1.0f / 720.0f);
  p = fmaf(p, r, 1.0f / 120.0f);
  p = fmaf(p, r, 1.0f / 24.0f);
  p = fmaf(p, r, 1.0f / 6.0f);
  p = fmaf(p, r, 0.5f);
  p = fmaf(p, r, 1.0f);
  p = fmaf(p, r, 1.0f);
  int power = __float_as_int(shifted) - __float_as_int(ROUNDER);
  int half = power >> 1;
  return (p * __int_as_float((half + 127) << 23)) * __int_as_float((power - half + 127) << 23);
}

__device__ inline float exact_log(float x) {
  bool tiny = x < 0x1p-126f;
  int bits = __float_as_int(tiny ? x * 8388608.0f : x);
  int power = (bits - 0x3f3504f3) >> 23;
  float f = __int_as_float(bits - (power << 23)) - 1.0f;
  float n = float(tiny ? power - 23 : power);
  float s = f / (2.0f + f);
  float z = s * s;
  float p = fmaf(2.0f / 9.0f, z, 2.0f / 7.0f);
  p = fmaf(p, z, 2.0f / 5.0f);
  p = fmaf(p, z, 2.0f / 3.0f);
  float result = fmaf(n, LN2_HIGH, fmaf(n, LN2_LOW, fmaf(-s, fmaf(-p, z, f), f)));
  result = x < infinity() ? result : x;
  result = x == 0.0f ? -infinity() : result;
  return x < 0.0f ? not_a_number() : result;
}

__device__ inline float exact_tanh(float x) {
  float size = fabsf(x), z = size * size;
  float p = fmaf(-0.005716967f, z, 0.02065052f);
  p = fmaf(p, z, -0.053743478f);
  p = fmaf(p, z, 0.13331491f);
  p = fmaf(p, z, -0.33333284f);
  float far = 1.0f - 2.0f / (exact_exp(size + size) + 1.0f);
  return copysignf(size < 0.625f ? fmaf(p * z, size, size) : far, x);
}

__device__ inline float logistic(float x) { return 1.0f / (1.0f + exact_exp(-x)); }

struct Normal {
  float distribution, density;
};

__device__ inline Normal normal(float x) {
  float bell = exact_exp(-0.5f * (x * x)), t = 1.0f / fmaf(fabsf(x), 0.3125f, 1.0f);
  float p = fmaf(0.03532711f, t, -0.13579834f);
  p = fmaf(p, t, 0.14035009f);
  p = fmaf(p, t, -0.0045161704f);
  p = fmaf(p, t, 0.1053984f);
  p = fmaf(p, t, 0.10967347f);
  p = fmaf(p, t, 0.12490318f);
  p = fmaf(p, t, 0.124662355f);
  float tail = bell * (t * p);
  return {x < 0.0f ? tail : 1.0f - tail, bell * 0.3989423f};
}

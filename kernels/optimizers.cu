// Twin: optimizers.py.
#include "common.cuh"

struct Scalars {
  float rate, inv_count, inv_root, slot;
};

struct Sums {
  const float *left, *right;
  i64 halved;

  __device__ float operator[](i64 i) const { return halved ? left[i] + right[i] : left[i]; }
};

__device__ float flush(float moment) { return fabsf(moment) < 0x1p-100f ? 0.0f : moment; }

// Threads of a bad step all write the same mark, and those that see it early skip a state nobody will use.
__device__ void conclude(bool finite, Sums sums, i64 count, Scalars step, float* journal) {
  if (thread_index() == 0) {
    journal[1 + int(step.slot)] = sums[count] * step.inv_count;
    finite &= is_finite(sums[count]);
  }
  if (!finite) journal[0] = step.slot + 1.0f;
}

KERNEL sgd(const float* old, float* next, const float* left, const float* right, i64 halved,
           const Scalars* scalars, float* journal, i64 count, float momentum, i64 heavy) {
  i64 i = thread_index();
  if (i >= count || journal[0] != 0.0f) return;
  Scalars step = *scalars;
  Sums sums{left, right, halved};
  float g = sums[i] * step.inv_count;
  if (heavy) next[count + i] = g = flush(momentum * old[count + i] + g);
  float w = old[i] - step.rate * g;
  next[i] = w;
  conclude(is_finite(w), sums, count, step, journal);
}

KERNEL adam(const float* old, float* next, const float* left, const float* right, i64 halved,
           const Scalars* scalars, float* journal, i64 count, float keep1, float take1, float keep2, float take2, float eps) {
  i64 i = thread_index();
  if (i >= count || journal[0] != 0.0f) return;
  Scalars step = *scalars;
  Sums sums{left, right, halved};
  float g = sums[i] * step.inv_count;
  float m = flush(keep1 * old[count + i] + take1 * g);
  float v = flush(keep2 * old[2 * count + i] + take2 * (g * g));
  float w = old[i] - (step.rate * m) / (sqrtf(v) * step.inv_root + eps);
  next[i] = w;
  next[count + i] = m;
  next[2 * count + i] = v;
  conclude(is_finite(w) && is_finite(v), sums, count, step, journal);
}

// Twin: batch_norm.py.
#include "batches.cuh"

// Where this thread's element lies.
struct Place {
  i64 at, column, own, real;
  bool exists, is_real;

  __device__ Place(const i64* cursor, i64 shards, i64 examples, i64 each, i64 width) : at(thread_index()) {
    i64 shard = at;
    column = peel(shard, width);
    i64 row = peel(shard, examples * each);
    own = shard * width + column, real = Cursor(cursor).real_examples(shard, examples) * each;
    exists = shard < shards, is_real = row < real;
  }
};

namespace twin {

TWIN moments(const float* sums, const float* spreads, const float* old_mean, const float* old_var, const i64* cursor,
             float* mean, float* inverse, float* new_mean, float* new_var, i64 shards, i64 examples, i64 each,
             i64 width, float eps, float momentum) {
  i64 at = thread_index(), shard = at, j = peel(shard, width);
  if (shard >= shards) return;
  i64 real = Cursor(cursor).real_examples(shard, examples) * each;
  float part = 1.0f / float(max(real, 1ll)), centre = sums ? sums[at] * part : old_mean[j];
  mean[at] = centre;
  inverse[at] = 1.0f / sqrtf((sums ? spreads[at] * part : old_var[j]) + eps);
  if (!new_mean) return;
  new_mean[at] = (1.0f - momentum) * old_mean[j] + momentum * centre;
  new_var[at] = (1.0f - momentum) * old_var[j] + momentum * (spreads[at] / float(max(real - 1, 1ll)));
}

TWIN normalize(const float* x, const float* mean, const float* inverse, const float* scale, const float* shift,
               const i64* cursor, float* standard, float* y, i64 shards, i64 examples, i64 each, i64 width) {
  Place p(cursor, shards, examples, each, width);
  if (!p.exists) return;
  float value = (x[p.at] - mean[p.own]) * inverse[p.own];
  standard[p.at] = p.is_real ? value : 0.0f;
  y[p.at] = p.is_real ? value * scale[p.column] + shift[p.column] : 0.0f;
}

TWIN derivative(const float* g, const float* standard, const float* sums, const float* dots, const float* inverse,
                const float* scale, const i64* cursor, float* out, i64 shards, i64 examples, i64 each, i64 width) {
  Place p(cursor, shards, examples, each, width);
  if (!p.exists) return;
  float value = g[p.at], part = 1.0f / float(max(p.real, 1ll));
  if (sums) value = (value - sums[p.own] * part) - standard[p.at] * (dots[p.own] * part);
  out[p.at] = p.is_real ? value * (inverse[p.own] * scale[p.column]) : 0.0f;
}

}  // namespace twin

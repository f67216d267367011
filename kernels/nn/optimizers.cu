// Twin: optimizers.py.
#include "common.cuh"

enum Rule { SGD, MOMENTUM, ADAM };

struct Scalars {
  float rate, inv_count, inv_root, slot, shrink, inv_examples;
};

__device__ inline float flush(float moment) { return fabsf(moment) < 0x1p-100f ? 0.0f : moment; }

template <int RULE, int HALVED, int WRITES = 1>
__device__ __forceinline__ void update_weight(const float* old, float* next,
                                              const float* left, const float* right, const float* squares,
                                              const float* scalars, float* journal, i64 size, i64 trained, i64 tracked,
                                              i64 decayed, float clip, float decay, float keep1, float take1,
                                              float keep2, float take2, float eps) {
  i64 i = thread_index();
  if (i >= trained + tracked) return;
  // Threads of a bad step all write the same mark, and those that see it early skip a state nobody will use.
  bool is_halted = journal[0] != 0.0f;
  Scalars step = *reinterpret_cast<const Scalars*>(scalars);
  auto sum = [&](i64 at) { return HALVED ? left[at] + right[at] : left[at]; };
  float norm = squares ? sqrtf(squares[0]) * step.inv_count : 0.0f, w = sum(i) * step.inv_examples, m = 0.0f, v = 0.0f;
  if (i < trained) {
    float g = (sum(i) * step.inv_count) * (squares ? fminf(1.0f, clip / (norm + 1e-6f)) : 1.0f);
    g = decay != 0.0f && i < decayed ? g + decay * old[i] : g;
    float shrink = i < decayed ? step.shrink : 1.0f;
    if (RULE == ADAM) {
      m = flush(keep1 * old[size + i] + take1 * g);
      v = flush(keep2 * old[size + trained + i] + take2 * (g * g));
      w = old[i] * shrink - (step.rate * m) / (sqrtf(v) * step.inv_root + eps);
    } else {
      m = RULE == MOMENTUM ? flush(keep1 * old[size + i] + g) : g;
      w = old[i] * shrink - step.rate * m;
    }
  }
  if (is_halted) return;
  if (WRITES) next[i] = w;
  if (WRITES && RULE >= MOMENTUM && i < trained) next[size + i] = m;
  if (WRITES && RULE == ADAM && i < trained) next[size + trained + i] = v;
  bool finite = is_finite(w) && is_finite(v) && is_finite(norm);
  if (i == 0) {
    journal[1 + int(step.slot)] = sum(trained + tracked) * step.inv_count;
    finite &= is_finite(sum(trained + tracked));
  }
  if (!finite) journal[0] = step.slot + 1.0f;
}

namespace twin {

template <int RULE, int HALVED>
TWIN update(const float* __restrict__ old, float* __restrict__ next, const float* left, const float* right,
            const float* squares, const float* scalars, float* journal, i64 size, i64 trained, i64 tracked, i64 slots,
            float clip, float decay, float keep1, float take1, float keep2, float take2, float eps) {
  update_weight<RULE, HALVED>(old, next, left, right, squares, scalars, journal, size, trained, tracked, trained, clip,
                              decay, keep1, take1, keep2, take2, eps);
}

template <int RULE, int HALVED>
TWIN update_exempting(const float* __restrict__ old, float* __restrict__ next, const float* left, const float* right,
                      const float* squares, const float* scalars, float* journal, i64 size, i64 trained, i64 tracked,
                      i64 decayed, i64 slots, float clip, float decay, float keep1, float take1, float keep2,
                      float take2, float eps) {
  update_weight<RULE, HALVED>(old, next, left, right, squares, scalars, journal, size, trained, tracked, decayed, clip,
                              decay, keep1, take1, keep2, take2, eps);
}

template <int RULE, int HALVED, int WRITES>
TWIN update_in_place(float* state, const float* left, const float* right, const float* squares, const float* scalars,
                     float* journal, i64 size, i64 trained, i64 tracked, i64 decayed, i64 slots, float clip,
                     float decay, float keep1, float take1, float keep2, float take2, float eps) {
  update_weight<RULE, HALVED, WRITES>(state, state, left, right, squares, scalars, journal, size, trained, tracked,
                                      decayed, clip, decay, keep1, take1, keep2, take2, eps);
}

}  // namespace twin

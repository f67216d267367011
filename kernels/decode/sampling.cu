// Twin: sampling.py. A thread looks after one survivor, and every thread runs each ordered sum.
#include "elementary.cuh"

constexpr int MAX_BEST = 64, MAX_WINDOW = 64;
constexpr i64 STATE_MAGIC = 0x3153504d41534d4cll, RESULT_MAGIC = 0x3152504d41534d4cll;
enum Word { MAGIC, GENERATOR, EMITTED, STOP, PLACE, TOKENS };
enum Stop { NONE, END_TOKEN, BUDGET, NAN_LOGIT, BAD_MAGIC };

// Lets all threads see every thread's value.
template <typename T>
__device__ void publish(T* all, int place, T value) {
  __syncthreads();
  all[place] = value;
  __syncthreads();
}

__device__ inline float in_order(const float* values) {
  float sum = 0.0f;
#pragma unroll
  for (int i = 0; i < MAX_BEST; i++) sum += values[i];
  return sum;
}

namespace twin {

TWIN draw(const float* logits, const i64* keys, i64* state, i64* result, float* context, i64 rows, i64 size, i64 best,
          i64 length, float inverse_temperature, i64 top_k, float top_p, float penalty, i64 window, i64 budget, i64 end0,
          i64 end1, i64 end2, i64 end3) {
  __shared__ int ids[MAX_BEST], recent[MAX_WINDOW];
  __shared__ float p[MAX_BEST];
  int own = threadIdx.x, token = ~unsigned(keys[0]), id = own < best ? ~unsigned(keys[own]) : size + own;
  i64 emitted = state[EMITTED], place = state[PLACE];
  unsigned generator = state[GENERATOR];
  bool is_sound = state[MAGIC] == STATE_MAGIC && result[MAGIC] == RESULT_MAGIC, is_stopped = state[STOP];
  if (!is_sound && own == 0) result[STOP] = BAD_MAGIC;
  if (!is_sound || is_stopped) return;
  const float* x = logits + min(place, rows - 1) * size;
  publish(recent, own, own < min(window, emitted) ? int(state[TOKENS + (emitted - 1 - own) % MAX_WINDOW]) : -1);
  if (x[token] != x[token]) {
    if (own == 0) result[STOP] = state[STOP] = NAN_LOGIT;
    return;
  }
  if (inverse_temperature != 0.0f) {
    float value = own < best ? x[id] : 0.0f, top = -infinity();
    publish(ids, own, id);
    int order = 0, repeats = 0;
#pragma unroll
    for (int j = 0; j < MAX_BEST; j++) order += ids[j] < id, repeats += recent[j] == id;
    for (; repeats; repeats--) value = value > 0.0f ? value / penalty : value * penalty;
    publish(p, order, value = own < best ? value * inverse_temperature : -infinity());
#pragma unroll
    for (int j = 0; j < MAX_BEST; j++) top = fmaxf(top, p[j]);
    publish(p, order, value = own >= best ? 0.0f : value == top ? 1.0f : exact_exp(value - top));
    publish(p, order, value /= in_order(p));
    int rank = 0;
#pragma unroll
    for (int j = 0; j < MAX_BEST; j++) rank += p[j] > value || (p[j] == value && j < order);
    publish(p, rank, value);
    float floor = top_k > 0 && top_k < best ? p[top_k - 1] : 0.0f, mass = 0.0f;
#pragma unroll
    for (int j = 0; j < MAX_BEST; j++)
      if (mass += p[j]; top_p < 1.0f && mass >= top_p) floor = fmaxf(floor, p[j]);
    publish(p, order, value = value < floor ? 0.0f : value);
    publish(p, order, value / in_order(p));
    publish(ids, order, value > 0.0f ? id : -1);
    generator ^= generator << 13, generator ^= generator >> 17, generator ^= generator << 5;
    float u = float(generator >> 8) * 0x1p-24f, running = 0.0f;
#pragma unroll
    for (int j = 0; j < MAX_BEST; j++) {
      if (running <= u && ids[j] >= 0) token = ids[j];
      running += p[j];
    }
  }
  if (context && place + 1 >= length) {
    for (i64 first = 0; first < length - 1; first += MAX_BEST) {
      float next = context[min(first + own + 1, length - 1)];
      __syncthreads();
      if (first + own < length - 1) context[first + own] = next;
    }
  }
  if (own) return;
  bool is_end = token == end0 || token == end1 || token == end2 || token == end3;
  state[GENERATOR] = generator;
  result[TOKENS + emitted % MAX_WINDOW] = state[TOKENS + emitted % MAX_WINDOW] = token;
  result[EMITTED] = state[EMITTED] = emitted + 1;
  result[STOP] = state[STOP] = is_end ? END_TOKEN : emitted + 1 >= budget ? BUDGET : NONE;
  if (context) context[state[PLACE] = min(place + 1, length - 1)] = token;
}

}  // namespace twin

// Twin: step.py. One warp does everything; lane j < 5 carries sum j.
#include "tree_reduce.cuh"

constexpr int SAMPLES = 256, WIDTH = 5, MAX_SHARDS = 1024, MAX_POSTS = 64;
constexpr int LR = 4, INV_BATCH = 6, LOSSES = 0x900 / 4;

enum Order { STEP, FIRST, COUNT, DONE };

struct Post {
  u64 words[2];
  i64 first, count, salt, is_own;
};

// Samples in shared memory, laid out so that a shard's 32 lie in 32 different banks.
struct NearSamples {
  const float* values;

  __device__ static unsigned place(unsigned i) { return i / SAMPLES * SAMPLES + i % 8 * 32 + i % SAMPLES / 8; }
  __device__ float operator[](unsigned i) const { return values[place(i)]; }
};

struct Model {
  float p[4], lr, inv_batch;

  __device__ Model(const float* page) : p{page[0], page[1], page[2], page[3]}, lr(page[LR]), inv_batch(page[INV_BATCH]) {}

  // Every lane gets all five sums: the halves that a butterfly pairs are those of the stated order.
  template <typename Samples>
  __device__ void shard_sums(Samples samples, int start, float (&v)[WIDTH]) const {
    unsigned i = (8 * threadIdx.x + start) % SAMPLES;
    float x = samples[i], x2 = x * x, x3 = x2 * x;
    float e = (((p[0] + p[1] * x) + p[2] * x2) + p[3] * x3) - samples[SAMPLES + i];
    float g = 2.0f * e;
    v[0] = e * e, v[1] = g, v[2] = g * x, v[3] = g * x2, v[4] = g * x3;
#pragma unroll
    for (int half = 16; half; half /= 2)
#pragma unroll
      for (int j = 0; j < WIDTH; j++) v[j] += __shfl_xor_sync(WARP, v[j], half);
  }

  template <typename Samples>
  __device__ void reduce_shards(Samples samples, i64 step, int shards, int first, int count, float (&v)[WIDTH]) const {
    __shared__ float rows[MAX_SHARDS * WIDTH];
    int start = int(step % SAMPLES) * shards + first;
    if (count == 1) return shard_sums(samples, start, v);
    for (int shard = 0; shard < count; shard++) {
      shard_sums(samples, start + shard, v);
      if (threadIdx.x < WIDTH) rows[shard * WIDTH + threadIdx.x] = own(v);
    }
    reduce_rows(rows, count, v);
  }

  // The sum that this lane carries.
  __device__ static float own(const float (&v)[WIDTH]) {
    return threadIdx.x == 0 ? v[0] : threadIdx.x == 1 ? v[1] : threadIdx.x == 2 ? v[2] : threadIdx.x == 3 ? v[3] : v[4];
  }

  __device__ static void reduce_rows(float* rows, int count, float (&v)[WIDTH]) {
    float total = threadIdx.x < WIDTH ? reduce_in_place(rows + threadIdx.x, count, WIDTH) : 0.0f;
#pragma unroll
    for (int j = 0; j < WIDTH; j++) v[j] = __shfl_sync(WARP, total, j);
  }

  __device__ bool update(const float (&sums)[WIDTH], float* loss) {
    float next[4];
    bool finite = is_finite(sums[0]);
#pragma unroll
    for (int j = 0; j < 4; j++) finite &= is_finite(next[j] = p[j] - (lr * sums[j + 1]) * inv_batch);
    if (!finite) return false;
#pragma unroll
    for (int j = 0; j < 4; j++) p[j] = next[j];
    if (threadIdx.x == 0) *loss = sums[0] * inv_batch;
    return true;
  }

  __device__ void finish(float* page, i64* order, i64 done) const {
    __syncwarp();
    if (threadIdx.x != 0) return;
#pragma unroll
    for (int j = 0; j < 4; j++) page[j] = p[j];
    order[DONE] = done;
  }
};

// Takes steps for as long as sums_of(samples, step, v) gives their reduced sums.
template <typename Sums>
__device__ void take_steps(Model& model, float* page, const float* samples, i64* order, Sums sums_of) {
  __shared__ float near[2 * SAMPLES], losses[SAMPLES];
  for (int i = threadIdx.x; i < 2 * SAMPLES; i += 32) near[NearSamples::place(i)] = samples[i];
  __syncwarp();
  unsigned first = order[STEP];
  int count = order[COUNT], done = 0;
  for (float v[WIDTH]; done < count; done++)
    if (!sums_of(NearSamples{near}, first + done, v) || !model.update(v, losses + (first + done) % SAMPLES)) break;
  __syncwarp();
  for (int i = threadIdx.x; i < min(done, SAMPLES); i += 32)
    page[LOSSES + (first + i) % SAMPLES] = losses[(first + i) % SAMPLES];
  model.finish(page, order, done);
}

namespace twin {

TWIN gradients(const float* page, const float* samples, const i64* order, float* out, i64 shards) {
  float v[WIDTH];
  Model(page).reduce_shards(samples, order[STEP], shards, order[FIRST], order[COUNT], v);
  if (threadIdx.x < WIDTH) out[threadIdx.x] = Model::own(v);
}

TWIN apply(float* page, float* rows, i64* order, i64 shards) {
  __shared__ float near[MAX_SHARDS * WIDTH];
  Model model(page);
  for (int i = threadIdx.x; i < shards * WIDTH; i += 32) {
    near[i] = rows[i];
    rows[i] = -0.0f;
  }
  __syncwarp();
  float v[WIDTH];
  Model::reduce_rows(near, shards, v);
  model.finish(page, order, model.update(v, page + LOSSES + order[STEP] % SAMPLES));
}

TWIN run(float* page, const float* samples, i64* order, i64 shards) {
  Model model(page);
  auto run_with = [&](int shards) {
    take_steps(model, page, samples, order, [&](NearSamples near, unsigned step, float (&v)[WIDTH]) {
      model.reduce_shards(near, step, shards, 0, shards, v);
      return true;
    });
  };
  // One shard gets a loop of its own, with no branch but the last.
  shards == 1 ? run_with(1) : run_with(shards);
}

TWIN trade(float* page, const float* samples, i64* order, const i64* table, i64 subtrees, i64 shards, i64 patience_ns) {
  __shared__ float rows[MAX_SHARDS * WIDTH];
  __shared__ Post posts[MAX_POSTS];
  for (int i = threadIdx.x; i < subtrees; i += 32) posts[i] = reinterpret_cast<const Post*>(table)[i];
  __syncwarp();
  Model model(page);
  bool carries = threadIdx.x < WIDTH;
  take_steps(model, page, samples, order, [&](NearSamples near, unsigned step, float (&v)[WIDTH]) {
    auto place_of = [&](int subtree) { return reinterpret_cast<volatile u64*>(posts[subtree].words[step & 1]) + threadIdx.x; };
    // A read takes longer than all the arithmetic, so the last one is first tried before that.
    u64 early = carries ? *place_of(subtrees - 1) : 0;
    for (int shard = 0; carries && shard < shards; shard++) rows[shard * WIDTH + threadIdx.x] = -0.0f;
    for (int subtree = 0; subtree < subtrees; subtree++) {
      const Post& post = posts[subtree];
      volatile u64* place = place_of(subtree);
      u64 stamp = u64(step + unsigned(post.salt)) << 32, word = stamp;
      if (post.is_own) {
        model.reduce_shards(near, step, shards, post.first, post.count, v);
        word |= unsigned(__float_as_int(Model::own(v)));
        if (carries) *place = word;
      } else if (subtree == subtrees - 1 && !__any_sync(WARP, carries && (early ^ stamp) >> 32)) {
        word = early;
      } else {
        // A cycle stands for half a nanosecond, since the timer that counts those ticks too seldom.
        i64 deadline = clock64() + 2 * patience_ns;
        while (__any_sync(WARP, carries && ((word = *place) ^ stamp) >> 32))
          if (__any_sync(WARP, clock64() > deadline)) return false;
      }
      if (carries) rows[post.first * WIDTH + threadIdx.x] = __int_as_float(unsigned(word));
    }
    Model::reduce_rows(rows, shards, v);
    return true;
  });
}

}  // namespace twin

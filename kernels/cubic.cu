// Twin: cubic.py. One warp does everything; lane j < 5 carries sum j.
#include "fold.cuh"

constexpr int SAMPLES = 256, WIDTH = 5, MAX_SHARDS = 1024;
constexpr int LR = 4, INV_BATCH = 6, LOSSES = 0x900 / 4;

struct Order {
  i64 step, first, count, done;
};

struct Model {
  float p[4], lr, inv_batch;

  __device__ Model(const float* page) : p{page[0], page[1], page[2], page[3]}, lr(page[LR]), inv_batch(page[INV_BATCH]) {}

  // Every lane gets all five sums: the halves that a butterfly pairs are those of the stated order.
  __device__ void shard_sums(const float* samples, int start, float (&v)[WIDTH]) const {
    int i = (8 * threadIdx.x + start) % SAMPLES;
    float x = samples[i], x2 = x * x, x3 = x2 * x;
    float e = (((p[0] + p[1] * x) + p[2] * x2) + p[3] * x3) - samples[SAMPLES + i];
    float g = 2.0f * e;
    v[0] = e * e, v[1] = g, v[2] = g * x, v[3] = g * x2, v[4] = g * x3;
#pragma unroll
    for (int half = 16; half; half /= 2)
#pragma unroll
      for (int j = 0; j < WIDTH; j++) v[j] += __shfl_xor_sync(WARP, v[j], half);
  }

  __device__ void fold_shards(const float* samples, i64 step, int shards, int first, int count, float (&v)[WIDTH]) const {
    __shared__ float rows[MAX_SHARDS * WIDTH];
    int start = int(step % SAMPLES) * shards + first;
    if (count == 1) return shard_sums(samples, start, v);
    for (int shard = 0; shard < count; shard++) {
      shard_sums(samples, start + shard, v);
#pragma unroll
      for (int j = 0; j < WIDTH; j++)
        if (threadIdx.x == j) rows[shard * WIDTH + j] = v[j];
    }
    fold_rows(rows, count, v);
  }

  __device__ static void fold_rows(float* rows, int count, float (&v)[WIDTH]) {
    float own = threadIdx.x < WIDTH ? fold_in_place(rows + threadIdx.x, count, WIDTH) : 0.0f;
#pragma unroll
    for (int j = 0; j < WIDTH; j++) v[j] = __shfl_sync(WARP, own, j);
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

  __device__ void finish(float* page, Order* order, i64 done) const {
    __syncwarp();
    if (threadIdx.x != 0) return;
#pragma unroll
    for (int j = 0; j < 4; j++) page[j] = p[j];
    order->done = done;
  }
};

KERNEL sums(const float* page, const float* samples, const Order* order, float* out, i64 shards) {
  float v[WIDTH];
  Model(page).fold_shards(samples, order->step, shards, order->first, order->count, v);
#pragma unroll
  for (int j = 0; j < WIDTH; j++)
    if (threadIdx.x == j) out[j] = v[j];
}

KERNEL apply(float* page, float* rows, Order* order, i64 shards) {
  __shared__ float near[MAX_SHARDS * WIDTH];
  Model model(page);
  for (int i = threadIdx.x; i < shards * WIDTH; i += 32) {
    near[i] = rows[i];
    rows[i] = -0.0f;
  }
  __syncwarp();
  float v[WIDTH];
  Model::fold_rows(near, shards, v);
  model.finish(page, order, model.update(v, page + LOSSES + order->step % SAMPLES));
}

KERNEL run(float* page, const float* samples, Order* order, i64 shards) {
  __shared__ float near[2 * SAMPLES], losses[SAMPLES];
  Model model(page);
  for (int i = threadIdx.x; i < 2 * SAMPLES; i += 32) near[i] = samples[i];
  __syncwarp();
  int first = order->step % SAMPLES, count = order->count, done = 0;
  for (float v[WIDTH]; done < count; done++) {
    model.fold_shards(near, first + done, shards, 0, shards, v);
    if (!model.update(v, losses + (first + done) % SAMPLES)) break;
  }
  __syncwarp();
  for (int i = threadIdx.x; i < min(done, SAMPLES); i += 32)
    page[LOSSES + (first + i) % SAMPLES] = losses[(first + i) % SAMPLES];
  model.finish(page, order, done);
}

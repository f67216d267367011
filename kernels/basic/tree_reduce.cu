// Twin: tree_reduce.py. Both axes are padded to powers of two, so that they make one full tree.
#include "tree_reduce.cuh"

__device__ inline int bits_for(int count) { return 32 - __clz(count - 1); }

namespace twin {

template <int CROWD>
TWIN tree_reduce(const float* __restrict__ parts, float* out, i64 groups, i64 outer, i64 inner, i64 width) {
  constexpr int COLUMNS = THREADS / CROWD;
  // One list of up to eight large parts, as a weight's shards are, takes a quarter of the grid.
  if (CROWD == 1 && groups == 1 && min(outer, inner) == 1 && outer * inner <= 8 && width >= 1 << 18 && width % 4 == 0 &&
      is_aligned(parts) && is_aligned(out)) {
    i64 at = 4 * thread_index();
    if (at >= width) return;
    Quad quads[8];
#pragma unroll
    for (int i = 0; i < 8; i++) quads[i] = i < outer * inner ? Quad::of(parts + i * width + at) : Quad{{-0.0f, -0.0f, -0.0f, -0.0f}};
    return make_quad([&](int j) { return full_tree<8>([&](int i) { return quads[i].at[j]; }); }).to(out + at);
  }
  i64 group = blockIdx.x, column = peel(group, (width + COLUMNS - 1) / COLUMNS) * COLUMNS + threadIdx.x % COLUMNS;
  int inner_bits = bits_for(inner), each = max(8, (1 << inner_bits + bits_for(outer)) / CROWD);
  int member = threadIdx.x / COLUMNS;
  parts += group * outer * inner * width + column;
  auto leaf = [&](int place) {
    int first = place >> inner_bits, second = place - (first << inner_bits);
    return column < width && first < outer && second < inner ? parts[(first * inner + second) * width] : -0.0f;
  };
  float sum = full_tree<8>(leaf, member * each);
  if (each > 8) {
    float stack[16] = {sum};
    for (int eight = 1, top = 1; eight < each / 8; eight++) {
      sum = full_tree<8>(leaf, member * each + 8 * eight);
      for (int bits = eight; bits & 1; bits >>= 1) sum = stack[--top] + sum;
      stack[top++] = sum;
    }
  }
  if constexpr (CROWD > 1) {
    __shared__ float sums[THREADS];
    sums[threadIdx.x] = sum;
    __syncthreads();
    if (member == 0) sum = full_tree<CROWD>([&](int i) { return sums[i * COLUMNS + threadIdx.x]; });
  }
  if (member == 0 && column < width) out[group * width + column] = sum;
}

}  // namespace twin

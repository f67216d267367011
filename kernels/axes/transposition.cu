// Twin: transposition.py. A block takes one tile.
#include "common.cuh"

namespace twin {

TWIN transpose(const float* __restrict__ x, float* __restrict__ y, i64 outer, i64 rows, i64 columns) {
  constexpr int TILE = 32;
  // The spare float keeps a column in different banks.
  __shared__ float tile[TILE][TILE + 1];
  i64 matrix = blockIdx.x, left = peel(matrix, (columns + TILE - 1) / TILE) * TILE;
  i64 top = peel(matrix, (rows + TILE - 1) / TILE) * TILE;
  int lane = threadIdx.x % TILE;
#pragma unroll
  for (int first = 0, i = threadIdx.x / TILE; first < TILE; first += THREADS / TILE, i += THREADS / TILE)
    if (top + i < rows && left + lane < columns) tile[i][lane] = x[(matrix * rows + top + i) * columns + left + lane];
  __syncthreads();
#pragma unroll
  for (int first = 0, j = threadIdx.x / TILE; first < TILE; first += THREADS / TILE, j += THREADS / TILE)
    if (left + j < columns && top + lane < rows) y[(matrix * columns + left + j) * rows + top + lane] = tile[lane][j];
}

}  // namespace twin

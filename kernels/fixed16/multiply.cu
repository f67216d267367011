// Twin: multiply.py, which states the order. Each block of threads takes one tile after another.
#include "tensor_cores.cuh"
#include "sums.cuh"

constexpr int TILE_M = 128;

struct Sizes {
  int tiles, pieces, length, blocks, bricks_down, bricks_across;
};

// A tile of results, and the block of terms that it takes next.
template <int TILE_N>
struct Tile {
  int index, matrix, piece, top, left, block, end;

  // Tiles that run at one time lie in a band of rows, and so share their bricks in the second cache.
  __device__ Tile(int index, const Sizes& sizes) : index(index) {
    constexpr int BAND = 8, WIDE = TILE_N / BRICK_ROWS;
    int down = (sizes.bricks_down + 1) / 2, across = (sizes.bricks_across + WIDE - 1) / WIDE;
    int place = index % (down * across), band = place / (BAND * across) * BAND, height = min(BAND, down - band);
    matrix = index / (down * across), piece = matrix % sizes.pieces, matrix /= sizes.pieces, place -= band * across;
    top = 2 * (band + place % height), left = WIDE * (place / height);
    block = piece * sizes.length, end = min(block + sizes.length, sizes.blocks);
  }

  // A brick past the matrix's end is its last one again. Those results are never stored.
  __device__ const int* brick(const int* factor, int number, int count, const Sizes& sizes) const {
    return factor + ((i64(matrix) * count + min(number, count - 1)) * sizes.blocks + block) * BRICK;
  }
};

// A warp's totals are DOWN x ACROSS fragments of 16 x 8, as `multiply_add` lays them out.
template <int DOWN, int ACROSS>
struct Totals {
  float at[DOWN][ACROSS][4] = {};

  // Calls visit(row, column, totals) for this thread's runs of WIDTH results, counted from its first one,
  // as far as they lie within so many rows and columns.
  template <int WIDTH = 1, typename Visit>
  __device__ void each(int rows, int columns, Visit visit) {
#pragma unroll
    for (int j = 0; j < 2 * ACROSS; j += WIDTH)
#pragma unroll
      for (int i = 0; i < 2 * DOWN; i++)
        if (int column = j / 2 * 8 + j % 2; 8 * i < rows && column < columns)
          visit(8 * i, column, &at[i / 2][j / 2][i % 2 * 2 + j % 2]);
  }

  // `rows` has the scales of this thread's two, and `columns` points at those of the fragment's eight.
  __device__ void add(int i, int j, const float (&sums)[4], const float (&rows)[2], const int* columns) {
    Run<2> scales = Run<2>::of(reinterpret_cast<const float*>(columns) + threadIdx.x % 4 * 2);
#pragma unroll
    for (int e = 0; e < 4; e++) at[i][j][e] = fmaf(sums[e], rows[e / 2] * scales.at[e % 2], at[i][j][e]);
  }
};

#if GENERATION == 90

// The copy engine fills a ring of stages, and two groups of four warps each multiply 64 rows from there.
// The last warp to leave a stage has it filled again, so none waits for another.
template <int TILE_N>
struct Multiplier {
  static constexpr int STAGES = 3, BRICKS = (TILE_M + TILE_N) / BRICK_ROWS, STAGE = BRICKS * BRICK, TILES = TILE_N / 8;
  using Results = Totals<1, TILES>;
  struct Ring {
    Arrival arrivals[STAGES];
    unsigned departures[STAGES];
  };
  const int *a, *b;
  const Sizes& sizes;
  Tile<TILE_N> ahead;
  unsigned stage = 0, parity = 0;

  __device__ static int top() { return threadIdx.x / 32 * 16; }
  __device__ static int left() { return 0; }

  __device__ static Ring& ring() {
    __shared__ Ring ring;
    return ring;
  }

  __device__ Multiplier(const int* a, const int* b, const Sizes& sizes) : a(a), b(b), sizes(sizes), ahead(blockIdx.x, sizes) {
    if (threadIdx.x < STAGES) ring().arrivals[threadIdx.x].set_up(), ring().departures[threadIdx.x] = 0;
    __syncthreads();
    for (int place = 0; place < STAGES; place++) fetch(place, threadIdx.x == 0);
  }

  // A stage has its bricks' codes, so that all groups of rows lie equally far apart, and then their scales.
  __device__ void fetch(int place, bool is_mine) {
    if (ahead.index >= sizes.tiles) return;
    if (is_mine) {
      int* words = dynamic_shared() + place * STAGE;
      Arrival& arrival = ring().arrivals[place];
      arrival.expect(4 * STAGE);
#pragma unroll
      for (int i = 0; i < BRICKS; i++) {
        const int* brick = i < 2 ? ahead.brick(a, ahead.top + i, sizes.bricks_down, sizes)
                                 : ahead.brick(b, ahead.left + i - 2, sizes.bricks_across, sizes);
        arrival.copy(words + i * SCALES, brick, 4 * SCALES);
        arrival.copy(words + BRICKS * SCALES + i * BRICK_ROWS, brick + SCALES, 4 * BRICK_ROWS);
      }
    }
    if (++ahead.block == ahead.end) ahead = Tile<TILE_N>(ahead.index + gridDim.x, sizes);
  }

  __device__ void extend(Results& totals, const Tile<TILE_N>&) {
    const int *words = dynamic_shared() + stage * STAGE, *scales = words + BRICKS * SCALES;
    u64 rows = describe(words + threadIdx.x / 128 * SCALES, CHUNK, GROUP), columns = describe(words + 2 * SCALES, CHUNK, GROUP);
    int high[TILES][4], cross[TILES][4];
    ring().arrivals[stage].wait(parity);
    open_products();
    // A description's address counts 16 bytes.
#pragma unroll
    for (int at = 0; at < PLANE / 4; at += 2 * CHUNK / 4) {
      start_product(high, rows + at, columns + at, at > 0);
      start_product(cross, rows + at, columns + at + PLANE / 4, at > 0);
      start_product(cross, rows + at + PLANE / 4, columns + at, true);
    }
    int row = top() + threadIdx.x % 32 / 4;
    float row_scales[2] = {__int_as_float(scales[row]), __int_as_float(scales[row + 8])};
    await_products();
    pin(high), pin(cross);
#pragma unroll
    for (int j = 0; j < TILES; j++) {
      float sums[4];
#pragma unroll
      for (int e = 0; e < 4; e++) sums[e] = float(high[j][e] * 256 + cross[j][e]);
      totals.add(0, j, sums, row_scales, scales + TILE_M + 8 * j);
    }
    __syncwarp();
    __threadfence_block();
    fetch(stage, threadIdx.x % 32 == 0 && atomicAdd(&ring().departures[stage], 1u) % (THREADS / 32) == THREADS / 32 - 1);
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

#else

// A warp takes 32 rows and half the columns. A chunk of a brick is a fragment, which it reads through the cache.
template <int TILE_N>
struct Multiplier {
  static constexpr int TILES = TILE_N / 16;
  using Results = Totals<2, TILES>;
  const int *a, *b;
  const Sizes& sizes;

  __device__ static int top() { return threadIdx.x / 64 * 32; }
  __device__ static int left() { return threadIdx.x / 32 % 2 * (TILE_N / 2); }

  __device__ static Codes<8> fragment(const int* brick, int row) {
    Codes<8> codes;
    const int* words = brick + row / 8 * GROUP + threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 8; i++) codes.hi.at[i] = words[i * CHUNK], codes.lo.at[i] = words[PLANE + i * CHUNK];
    return codes;
  }

  __device__ void extend(Results& totals, const Tile<TILE_N>& tile) {
    const int* rows = tile.brick(a, tile.top + top() / BRICK_ROWS, sizes.bricks_down, sizes);
    const int* columns = tile.brick(b, tile.left + left() / BRICK_ROWS, sizes.bricks_across, sizes);
    Codes<8> held[2][2];
    float row_scales[2][2];
#pragma unroll
    for (int i = 0; i < 4; i++) {
      int row = top() % BRICK_ROWS + 8 * i;
      held[i / 2][i % 2] = fragment(rows, row);
      row_scales[i / 2][i % 2] = __int_as_float(rows[SCALES + row + threadIdx.x % 32 / 4]);
    }
#pragma unroll
    for (int j = 0; j < TILES; j++) {
      int column = left() % BRICK_ROWS + 8 * j;
      Codes<8> codes = fragment(columns, column);
#pragma unroll
      for (int i = 0; i < 2; i++) {
        float sums[4];
        sums_of(sums, held[i], codes);
        totals.add(i, j, sums, row_scales[i], columns + SCALES + column);
      }
    }
  }
};

#endif

namespace twin {

template <int TILE_N>
TWIN product(const int* __restrict__ a, const int* __restrict__ b, float* __restrict__ c, const float* __restrict__ bias,
             const float* __restrict__ gate, i64 outer, i64 inner, i64 pieces, i64 m, i64 n, i64 k, i64 length,
             i64 rectify, i64 resume, i64 c_outer, i64 c_inner, i64 c_piece, i64 c_row) {
  auto count = [](i64 size, int each) { return int((size + each - 1) / each); };
  const Sizes sizes = {int(outer * inner * pieces) * count(m, TILE_M) * count(n, TILE_N), int(pieces), int(length),
                       count(k, BLOCK), count(m, BRICK_ROWS), count(n, BRICK_ROWS)};
  Multiplier<TILE_N> multiplier{a, b, sizes};
  for (int index = blockIdx.x; index < sizes.tiles; index += gridDim.x) {
    Tile<TILE_N> tile(index, sizes);
    typename Multiplier<TILE_N>::Results totals;
    // Of this thread's first result. It is worked out where it is used, since registers are scarce in between.
    struct Corner {
      i64 offset, column;
      int rows, columns;
    };
    auto corner = [&] {
      i64 row = i64(tile.top) * BRICK_ROWS + multiplier.top() + threadIdx.x % 32 / 4;
      i64 column = i64(tile.left) * BRICK_ROWS + multiplier.left() + threadIdx.x % 4 * 2;
      i64 matrix = tile.matrix / int(inner) * c_outer + tile.matrix % int(inner) * c_inner + tile.piece * c_piece;
      return Corner{matrix + row * c_row + column, column, int(min(m - row, i64(TILE_M))), int(min(n - column, i64(TILE_M)))};
    };
    if (resume) {
      Corner first = corner();
      totals.each(first.rows, first.columns, [&](int i, int j, float* total) { *total = (c + first.offset + i * c_row)[j]; });
    }
    for (; tile.block < tile.end; tile.block++) multiplier.extend(totals, tile);

    Corner first = corner();
    if (bias) totals.each(TILE_M, first.columns, [&](int, int j, float* total) { *total += (bias + first.column)[j]; });
    if (rectify) totals.each(TILE_M, TILE_M, [](int, int, float* total) { *total = *total <= 0.0f ? 0.0f : *total; });
    if (gate)
      totals.each(first.rows, first.columns, [&](int i, int j, float* total) {
        *total = (gate + first.offset + i * c_row)[j] <= 0.0f ? 0.0f : *total;
      });
    float* out = c + first.offset;
    auto store = [&](int i, int j, float* total) { (out + i * c_row)[j] = *total; };
    auto store_two = [&](int i, int j, float* total) { Run<2>{{total[0], total[1]}}.to(out + i * c_row + j); };
    if ((n | c_row | u64(out) / 4) % 2) totals.each(first.rows, first.columns, store);
    else totals.template each<2>(first.rows, first.columns, store_two);
  }
}

}  // namespace twin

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
  float at[DOWN][ACROSS][4];

  // `in` is the warp's first result, and so many rows and columns are real from there on.
  __device__ void load(const float* in, i64 pitch, int rows, int columns) {
    int row = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2;
    in += row * pitch + column;
#pragma unroll
    for (int i = 0; i < 2 * DOWN; i++)
#pragma unroll
      for (int j = 0; j < 2 * ACROSS; j++)
        if (8 * i < rows - row && j / 2 * 8 + j % 2 < columns - column)
          at[i / 2][j / 2][i % 2 * 2 + j % 2] = (in + 8 * i * pitch)[j / 2 * 8 + j % 2];
  }

  // They pass through shared memory, 32 columns at a time, so that each store is a whole line.
  __device__ void store(float* out, i64 pitch, int rows, int columns, const float* __restrict__ bias, bool rectify,
                        const float* __restrict__ gate) const {
    __shared__ __align__(16) float stages[THREADS / 32][16][32 + 8];
    auto& stage = stages[threadIdx.x / 32];
    const int lane = threadIdx.x % 32;
    auto through_stage = [&](auto write) {
#pragma unroll
      for (int i = 0; i < DOWN; i++)
#pragma unroll
        for (int first = 0; first < ACROSS; first += 4) {
          __syncwarp();
#pragma unroll
          for (int e = 0; e < 8; e++) {
            const float* two = at[i][first + e / 2] + e % 2 * 2;
            Run<2>{{two[0], two[1]}}.to(&stage[lane / 4 + e % 2 * 8][e / 2 * 8 + lane % 4 * 2]);
          }
          __syncwarp();
          write(16 * i, 8 * first);
        }
    };
    if (rows >= 16 * DOWN && columns >= 8 * ACROSS && pitch % 4 == 0 && is_aligned(out) && is_aligned(bias) && !rectify && !gate) {
      Quad shifts[ACROSS / 4];
#pragma unroll
      for (int j = 0; j < ACROSS / 4; j++) shifts[j] = bias ? Quad::of(bias + 32 * j + lane % 8 * 4) : Quad{{-0.0f, -0.0f, -0.0f, -0.0f}};
      out += lane / 8 * pitch + lane % 8 * 4;
      through_stage([&](int top, int left) {
#pragma unroll
        for (int row = 0; row < 16; row += 4) {
          Quad totals = Quad::of(&stage[row + lane / 8][lane % 8 * 4]);
          make_quad([&](int j) { return totals.at[j] + shifts[left / 32].at[j]; }).to(out + (top + row) * pitch + left);
        }
      });
    } else {
      through_stage([&](int top, int left) {
        int real = left + lane < columns ? min(16, rows - top) : 0;
        float shift = bias && real > 0 ? bias[left + lane] : -0.0f;
        i64 place = top * pitch + left + lane;
#pragma unroll 4
        for (int row = 0; row < real; row++, place += pitch) {
          float value = stage[row][lane] + shift;
          out[place] = (rectify && value <= 0.0f) || (gate && gate[place] <= 0.0f) ? 0.0f : value;
        }
      });
    }
  }

  // This thread's two, of the scales of a fragment's eight columns.
  __device__ static Run<2> scales_at(const int* eight) { return Run<2>::of(reinterpret_cast<const float*>(eight) + threadIdx.x % 4 * 2); }

  __device__ void add(int i, int j, const float (&sums)[4], const float (&rows)[2], Run<2> scales) {
#pragma unroll
    for (int e = 0; e < 4; e++) at[i][j][e] = fmaf(sums[e], rows[e / 2] * scales.at[e % 2], at[i][j][e]);
  }
};

// Where a tile's results go, counted from its first one.
struct Corner {
  i64 offset, column;
  int rows, columns, blocks;
};

#if GENERATION == 90

// One thread has the copy engine fill a ring of stages, and two groups of four warps each multiply 64 rows
// from there. They take turns, so that one scales its sums while the other has the tensor cores.
template <int TILE_N>
struct Multiplier {
  static constexpr int BRICKS = (TILE_M + TILE_N) / BRICK_ROWS, STAGES = 12 / BRICKS, STAGE = BRICKS * BRICK, TILES = TILE_N / 8;
  using Results = Totals<1, TILES>;
  struct Ring {
    Arrival filled[STAGES], emptied[STAGES];
    Corner corners[STAGES];
  };
  unsigned stage = 0, parity = 0;
  int high[TILES][4], cross[TILES][4];

  __device__ static int top() { return threadIdx.x / 32 * 16; }
  __device__ static int left() { return 0; }

  __device__ static Ring& ring() {
    __shared__ Ring ring;
    return ring;
  }

  __device__ void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }

  // A stage has its bricks' codes, so that all groups of rows lie equally far apart, and then their scales.
  template <typename Locate>
  __device__ void feed(const int* a, const int* b, const Sizes& sizes, Locate locate) {
    for (int index = blockIdx.x; index < sizes.tiles; index += gridDim.x) {
      Tile<TILE_N> tile(index, sizes);
      for (Corner corner = locate(tile); tile.block < tile.end; tile.block++, advance()) {
        int* words = dynamic_shared() + stage * STAGE;
        Arrival& arrival = ring().filled[stage];
        ring().emptied[stage].wait(parity ^ 1);
        ring().corners[stage] = corner;
        arrival.expect(4 * STAGE);
#pragma unroll
        for (int i = 0; i < BRICKS; i++) {
          const int* brick = i < 2 ? tile.brick(a, tile.top + i, sizes.bricks_down, sizes)
                                   : tile.brick(b, tile.left + i - 2, sizes.bricks_across, sizes);
          arrival.copy(words + i * SCALES, brick, 4 * SCALES);
          arrival.copy(words + BRICKS * SCALES + i * BRICK_ROWS, brick + SCALES, 4 * BRICK_ROWS);
        }
      }
    }
  }

  __device__ void start_block(int group) {
    const int* words = dynamic_shared() + stage * STAGE;
    u64 rows = describe(words + group * SCALES, CHUNK, GROUP), columns = describe(words + 2 * SCALES, CHUNK, GROUP);
    ring().filled[stage].wait(parity);
    await_turn(group);
    open_products();
    // A description's address counts 16 bytes.
#pragma unroll
    for (int at = 0; at < PLANE / 4; at += 2 * CHUNK / 4) {
      start_product(high, rows + at, columns + at, at > 0);
      start_product(cross, rows + at, columns + at + PLANE / 4, at > 0);
      start_product(cross, rows + at + PLANE / 4, columns + at, true);
    }
    close_products();
    give_turn(group ^ 1);
  }

  __device__ void end_block(Results& totals) {
    const int* scales = dynamic_shared() + stage * STAGE + BRICKS * SCALES;
    int row = top() + threadIdx.x % 32 / 4;
    float row_scales[2] = {__int_as_float(scales[row]), __int_as_float(scales[row + 8])};
    await_products();
    pin(high), pin(cross);
    Run<2> column_scales[TILES];
#pragma unroll
    for (int j = 0; j < TILES; j++) {
      column_scales[j] = Results::scales_at(scales + TILE_M + 8 * j);
#pragma unroll
      for (int e = 0; e < 4; e++) cross[j][e] += high[j][e] * 256;
    }
    ring().emptied[stage].arrive();
    advance();
#pragma unroll
    for (int j = 0; j < TILES; j++) {
      float sums[4] = {float(cross[j][0]), float(cross[j][1]), float(cross[j][2]), float(cross[j][3])};
      totals.add(0, j, sums, row_scales, column_scales[j]);
    }
  }

  template <typename Locate, typename Begin, typename Store>
  __device__ void run(const int* a, const int* b, const Sizes& sizes, Locate locate, Begin begin, Store store) {
    if (threadIdx.x < STAGES) ring().filled[threadIdx.x].set_up(1), ring().emptied[threadIdx.x].set_up(THREADS);
    __syncthreads();
    // The compiler so knows that a warp agrees on it.
    int group = __shfl_sync(WARP, threadIdx.x / 128, 0);
    if (group == 2) {
      keep_registers<40, false>();
      if (threadIdx.x == THREADS) feed(a, b, sizes, locate);
    } else {
      keep_registers<232, true>();
      if (group == 1) give_turn(0);
      Results totals;
      Corner corner = {};
      for (int index = blockIdx.x; index < sizes.tiles; index += gridDim.x) {
        // The tile before is stored while the tensor cores work on this one.
        start_block(group);
        store(totals, corner);
        begin(totals, corner = ring().corners[stage]);
        end_block(totals);
        for (int block = 1; block < corner.blocks; block++) start_block(group), end_block(totals);
      }
      store(totals, corner);
      if (group == 0) await_turn(0);
    }
  }
};

#else

// A warp takes 32 rows and half the columns. A chunk of a brick is a fragment, which it reads through the cache.
template <int TILE_N>
struct Multiplier {
  static constexpr int TILES = TILE_N / 16;
  using Results = Totals<2, TILES>;

  __device__ static int top() { return threadIdx.x / 64 * 32; }
  __device__ static int left() { return threadIdx.x / 32 % 2 * (TILE_N / 2); }

  __device__ static Codes<8> fragment(const int* brick, int row) {
    Codes<8> codes;
    const int* words = brick + row / 8 * GROUP + threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 8; i++) codes.hi.at[i] = words[i * CHUNK], codes.lo.at[i] = words[PLANE + i * CHUNK];
    return codes;
  }

  __device__ void extend(Results& totals, const int* a, const int* b, const Sizes& sizes, const Tile<TILE_N>& tile) {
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
        totals.add(i, j, sums, row_scales[i], Results::scales_at(columns + SCALES + column));
      }
    }
  }

  template <typename Locate, typename Begin, typename Store>
  __device__ void run(const int* a, const int* b, const Sizes& sizes, Locate locate, Begin begin, Store store) {
    for (int index = blockIdx.x; index < sizes.tiles; index += gridDim.x) {
      Tile<TILE_N> tile(index, sizes);
      Results totals;
      for (begin(totals, locate(tile)); tile.block < tile.end; tile.block++) extend(totals, a, b, sizes, tile);
      store(totals, locate(tile));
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
  using Ours = Multiplier<TILE_N>;
  using Results = typename Ours::Results;
  auto locate = [&](const Tile<TILE_N>& tile) {
    i64 row = i64(tile.top) * BRICK_ROWS, column = i64(tile.left) * BRICK_ROWS;
    i64 matrix = tile.matrix / int(inner) * c_outer + tile.matrix % int(inner) * c_inner + tile.piece * c_piece;
    int rows = min(m - row, i64(TILE_M)), columns = min(n - column, i64(TILE_N));
    return Corner{matrix + row * c_row + column, column, rows, columns, tile.end - tile.block};
  };
  // Of this warp's results.
  auto own = [&](Corner corner) {
    int row = Ours::top(), column = Ours::left();
    return Corner{corner.offset + row * c_row + column, corner.column + column, corner.rows - row, corner.columns - column};
  };
  auto begin = [&](Results& totals, Corner corner) {
    totals = {};
    if (Corner first = own(corner); resume) totals.load(c + first.offset, c_row, first.rows, first.columns);
  };
  auto store = [&](Results& totals, Corner corner) {
    Corner first = own(corner);
    totals.store(c + first.offset, c_row, first.rows, first.columns, bias ? bias + first.column : bias, rectify,
                 gate ? gate + first.offset : gate);
  };
  Ours().run(a, b, sizes, locate, begin, store);
}

}  // namespace twin

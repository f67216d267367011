// Twin: bricks.py, which has the layout. A block makes one brick, and a warp one group of it. Lane 4 g + t
// has row g, and word t of each chunk, so every load uses whole sectors and every store is contiguous.
#include "codes.cuh"

constexpr int CHUNKS = 8, CHUNK_TERMS = BLOCK / CHUNKS;

struct Brick {
  i64 matrix, row, first, number;
  float values[4 * CHUNKS];

  __device__ Brick(i64 rows, i64 terms, i64 matrix, i64 top, i64 block)
      : matrix(matrix), row(top * BRICK_ROWS + thread() / 4), first(block * BLOCK),
        number((matrix * ((rows + BRICK_ROWS - 1) / BRICK_ROWS) + top) * ((terms + BLOCK - 1) / BLOCK) + block) {}

  // This block's. With ACROSS, neighbours in memory are rows, and so neighbouring blocks take neighbouring rows.
  template <bool ACROSS>
  __device__ static Brick of(i64 rows, i64 terms) {
    i64 down = (rows + BRICK_ROWS - 1) / BRICK_ROWS, along = (terms + BLOCK - 1) / BLOCK, matrix = blockIdx.x;
    i64 early = peel(matrix, ACROSS ? down : along), late = peel(matrix, ACROSS ? along : down);
    return {rows, terms, matrix, ACROSS ? early : late, ACROSS ? late : early};
  }

  __device__ static int thread() { return threadIdx.x % THREADS; }

  // This thread's first term, within the block.
  __device__ static int own() { return threadIdx.x % 4 * 4; }

  // `fetch(term)` gives the value so many terms past this thread's first, or a Quad of those from there.
  template <int WIDTH, typename Fetch>
  __device__ void read(Fetch fetch) {
#pragma unroll
    for (int i = 0; i < 4 * CHUNKS; i += WIDTH) {
      Run<WIDTH> run = {fetch(i / 4 * CHUNK_TERMS + i % 4)};
#pragma unroll
      for (int j = 0; j < WIDTH; j++) values[i + j] = run.at[j];
    }
  }

  template <bool ACROSS>
  __device__ void read_matrix(const float* __restrict__ x, i64 rows, i64 terms, i64 x_row, i64 x_term) {
    int real = row < rows ? int(min(terms - first, i64(BLOCK))) - own() : 0;
    x += row * x_row + (first + own()) * x_term;
    if (real <= BLOCK - CHUNK_TERMS + 3 || x_term >> 22) read<1>([&](int term) { return term < real ? x[term * x_term] : 0.0f; });
    else if (ACROSS || x_term != 1) read<1>([&](int term) { return x[term * int(x_term)]; });
    else if (x_row % 4 || !is_aligned(x)) read<1>([&](int term) { return x[term]; });
    else read<4>([&](int term) { return Quad::of(x + term); });
  }

  __device__ void write(int* out) const {
    int* words = out + number * BRICK;
    Scale scale = Scale::of(values);
    if (own() == 0) words[SCALES + thread() / 4] = __float_as_int(scale.scale);
    words += thread() / 32 * GROUP + threadIdx.x % 32;
#pragma unroll
    for (int chunk = 0; chunk < CHUNKS; chunk++)
      Codes<1>::of(values + 4 * chunk, scale.inverse, chunk * CHUNK_TERMS + own()).to(words + chunk * CHUNK, PLANE);
  }
};

// Where a place's window starts, or how far a tap lies from there. The two meet only in the same phase,
// and then at the sums of their other fields.
struct alignas(16) Spot {
  unsigned y, x, offset;
  int phase;
};

namespace twin {

template <int ACROSS>
TWIN matrices(const float* __restrict__ x, int* __restrict__ out, i64 outer, i64 inner, i64 rows, i64 terms,
              i64 x_outer, i64 x_inner, i64 x_row, i64 x_term) {
  Brick brick = Brick::of<ACROSS>(rows, terms);
  i64 first = brick.matrix, second = peel(first, inner);
  brick.read_matrix<ACROSS>(x + first * x_outer + second * x_inner, rows, terms, x_row, x_term);
  brick.write(out);
}

// A block takes a square, and each of its halves one brick of either kind. The second reading finds the cache.
TWIN both_ways(const float* __restrict__ x, int* __restrict__ out, int* __restrict__ turned, i64 shards, i64 rows, i64 terms) {
  i64 shard = blockIdx.x, along = peel(shard, (terms + BLOCK - 1) / BLOCK), down = peel(shard, (rows + BLOCK - 1) / BLOCK);
  int half = threadIdx.x / THREADS;
  x += shard * rows * terms;
  if (Brick brick(rows, terms, shard, 2 * down + half, along); (2 * down + half) * BRICK_ROWS < rows)
    brick.read_matrix<false>(x, rows, terms, terms, 1), brick.write(out);
  if (Brick brick(terms, rows, shard, 2 * along + half, down); (2 * along + half) * BRICK_ROWS < terms)
    brick.read_matrix<true>(x, terms, rows, 1, terms), brick.write(turned);
}

template <int ACROSS>
TWIN windows(const float* __restrict__ x, int* __restrict__ out, i64 shards, i64 rows, i64 terms, i64 images,
             i64 height, i64 width, i64 channels, i64 places_down, i64 places_across, i64 size, i64 stride,
             i64 offset, i64 spreads, i64 is_transposed) {
  Brick brick = Brick::of<ACROSS>(rows, terms);
  const unsigned high = height, wide = width, deep = channels, step = stride, shift = offset;
  // Offsets have 32 bits: this thread's image or channel goes into `x`, and with ACROSS they count pixels.
  x += brick.matrix * images * height * width * channels;
  auto spot = [&](bool is_place, i64 index, i64 count) {
    if (index >= count) return Spot{0, 0, 0, is_place ? -1 : -2};
    unsigned channel = is_place ? 0 : peel(index, channels), across = peel(index, is_place ? places_across : size);
    unsigned down = is_place ? peel(index, places_down) : index, image = is_place ? index : 0;
    int phase = 0;
    if (spreads) {
      if (is_place) down += shift, across += shift;
      if (step > 1) phase = down % step * step + across % step, down /= step, across /= step;
      if (!is_place) down = -down, across = -across;
    } else if (is_place) {
      down = down * step - shift, across = across * step - shift;
    }
    x += ACROSS ? channel : image * height * width * channels;
    unsigned pixels = down * wide + across;
    return Spot{down, across, ACROSS ? image * high * wide + pixels : pixels * deep + channel, phase};
  };
  // The spots that a warp reads at one time are neighbours.
  __shared__ Spot spots[CHUNKS][4][4];
  if (int term = threadIdx.x; term < BLOCK) spots[term / 16][term % 4][term / 4 % 4] = spot(ACROSS, brick.first + term, terms);
  const Spot mine = spot(!ACROSS, brick.row, rows);
  __syncthreads();
  auto pixel = [&](int term, auto load) {
    Spot other = spots[term / 16][term % 4][threadIdx.x % 4];
    bool meets = (mine.phase == other.phase) & (mine.y + other.y < high) & (mine.x + other.x < wide);
    return meets ? load(x + u64(mine.offset + other.offset) * (ACROSS ? deep : 1)) : decltype(load(x)){};
  };
  if (!ACROSS && deep % 4 == 0 && is_aligned(x))
    brick.read<4>([&](int term) { return pixel(term, [](const float* at) { return Quad::of(at); }); });
  else brick.read<1>([&](int term) { return pixel(term, [](const float* at) { return *at; }); });
  brick.write(out);
}

}  // namespace twin

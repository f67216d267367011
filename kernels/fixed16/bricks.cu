// Twin: bricks.py, which has the layout. A block makes one brick.
#include "codes.cuh"

// Threads read along a line, whose floats are neighbours in memory: a row, or with ACROSS, a term.
template <bool ACROSS>
struct Reader {
  static constexpr int LENGTH = ACROSS ? BRICK_ROWS : BLOCK, LINES = BRICK_ROWS * BLOCK / LENGTH;
  i64 matrix, first_line, position;
  int lines;
  bool is_real;

  __device__ Reader(i64 rows, i64 terms) : matrix(blockIdx.x) {
    i64 first = peel(matrix, (terms + BLOCK - 1) / BLOCK) * BLOCK;
    i64 top = peel(matrix, (rows + BRICK_ROWS - 1) / BRICK_ROWS) * BRICK_ROWS;
    first_line = ACROSS ? first : top, position = (ACROSS ? top : first) + threadIdx.x % LENGTH;
    lines = min(i64(LINES), (ACROSS ? terms : rows) - first_line), is_real = position < (ACROSS ? rows : terms);
  }

  // `fetch(line)` gives this thread's float of one of the brick's lines.
  template <typename Fetch>
  __device__ void encode(int* out, Fetch fetch) const {
    constexpr int AT_ONCE = THREADS / LENGTH, EACH = LINES / AT_ONCE;
    __shared__ float tile[BRICK_ROWS][BLOCK + 1];
    int along = threadIdx.x % LENGTH, first = threadIdx.x / LENGTH;
    float values[EACH];
#pragma unroll
    for (int i = 0; i < EACH; i++) values[i] = is_real && first + i * AT_ONCE < lines ? fetch(first + i * AT_ONCE) : 0.0f;
#pragma unroll
    for (int i = 0; i < EACH; i++) (ACROSS ? tile[along][first + i * AT_ONCE] : tile[first + i * AT_ONCE][along]) = values[i];
    __syncthreads();

    // A thread takes chunks `part` and `part` + 4 of its row, so that a warp's stores are contiguous.
    int row = threadIdx.x / 4, part = threadIdx.x % 4, *brick = out + i64(blockIdx.x) * BRICK;
#pragma unroll
    for (int i = 0; i < EACH; i++) values[i] = tile[row][i / 16 * 64 + part * 16 + i % 16];
    Scale scale = Scale::of(values);
#pragma unroll
    for (int half = 0; half < 2; half++)
      Codes<4>::of(values + 16 * half, scale.inverse, 64 * half + 16 * part)
          .to(brick + row / 8 * GROUP + (4 * half + part) * CHUNK + row % 8 * 4, PLANE);
    if (part == 0) brick[SCALES + row] = __float_as_int(scale.scale);
  }
};

// Where a place's window starts, or how far a tap lies from there. The two meet only in the same phase.
struct alignas(16) Spot {
  int y, x, phase, image;
};

namespace twin {

template <int ACROSS>
TWIN matrices(const float* __restrict__ x, int* __restrict__ out, i64 outer, i64 inner, i64 rows, i64 terms,
              i64 x_outer, i64 x_inner, i64 x_row, i64 x_term) {
  Reader<ACROSS> reader(rows, terms);
  i64 first = reader.matrix, second = peel(first, inner), pitch = ACROSS ? x_term : x_row;
  x += first * x_outer + second * x_inner + reader.first_line * pitch + reader.position * (ACROSS ? x_row : x_term);
  reader.encode(out, [&](int line) { return x[line * pitch]; });
}

template <int ACROSS>
TWIN windows(const float* __restrict__ x, int* __restrict__ out, i64 shards, i64 rows, i64 terms, i64 images,
             i64 height, i64 width, i64 channels, i64 places_down, i64 places_across, i64 size, i64 stride,
             i64 offset, i64 spreads, i64 is_transposed) {
  Reader<ACROSS> reader(rows, terms);
  __shared__ Spot corners[Reader<ACROSS>::LINES];
  int step = stride;
  auto divided = [&](int y, int x) { return Spot{y / step, x / step, y % step * step + x % step}; };
  if (threadIdx.x < reader.lines) {
    i64 image = reader.first_line + threadIdx.x;
    int across = peel(image, places_across), down = peel(image, places_down), shift = offset;
    Spot corner = spreads ? divided(down + shift, across + shift) : Spot{down * step - shift, across * step - shift};
    corner.image = image;
    corners[threadIdx.x] = corner;
  }
  __syncthreads();
  i64 tap_y = reader.position, channel = peel(tap_y, channels), tap_x = peel(tap_y, size);
  Spot tap = spreads ? divided(tap_y, tap_x) : Spot{-int(tap_y), -int(tap_x)};
  x += reader.matrix * images * height * width * channels + channel;
  reader.encode(out, [&](int line) {
    Spot corner = corners[line];
    unsigned at_y = corner.y - tap.y, at_x = corner.x - tap.x;
    bool meets = corner.phase == tap.phase && at_y < unsigned(height) && at_x < unsigned(width);
    return meets ? x[((corner.image * height + at_y) * width + at_x) * channels] : 0.0f;
  });
}

}  // namespace twin

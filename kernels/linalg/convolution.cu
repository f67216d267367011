// Twin: convolution.py, which states the order.
#include "pipeline.cuh"

// Division by a number that many divisions share.
struct Divisor {
  unsigned count, inverse;

  __device__ Divisor(int count) : count(count), inverse(0xffffffffu / max(count, 1)) {}

  // Divide `index`, and return the remainder.
  __device__ int peel(int& index) const {
    unsigned quotient = __umulhi(index, inverse), rest = index - quotient * count;
    index = quotient + (rest >= count);
    return rest >= count ? rest - count : rest;
  }
};

// How windows move over images. Twin: Geometry in im2col.py.
struct Geometry {
  const float* images;
  int height, width;
  Divisor channels, places_down, places_across;
  int step, top, left;
  Divisor taps_across;
  int direction;

  struct Place {
    const float* corner;
    int y, x;
  };
  struct Term {
    int offset, y, x;
  };
  static constexpr int OUTSIDE = -(1 << 30);

  __device__ Place place(int index, bool is_real) const {
    int x = left + places_across.peel(index) * step, y = top + places_down.peel(index) * step;
    return {images + i64((index * height + y) * width + x) * int(channels.count), is_real ? y : OUTSIDE, x};
  }

  __device__ Term term(int index, bool is_real) const {
    int channel = channels.peel(index), x = taps_across.peel(index) * direction, y = index * direction;
    return {(y * width + x) * int(channels.count) + channel, is_real ? y : OUTSIDE, x};
  }

  template <int WIDTH>
  __device__ void copy(float* target, Place place, Term term) const {
    bool is_inside = unsigned(place.y) + term.y < height && unsigned(place.x) + term.x < width;
    copy_soon<WIDTH>(target, place.corner + term.offset, is_inside);
  }
};

__device__ inline int blocks(int items, int each) { return unsigned(items + each - 1) / each; }

__device__ inline int take(int& index, int count) {
  int rest = unsigned(index) % count;
  index = unsigned(index) / count;
  return rest;
}

template <int TEAM, int COLUMNS, typename Tile>
__device__ inline void copy_rows(Tile& tile, const float* matrix, int stride, int rows, int columns) {
  stride % 4 == 0 && is_aligned(matrix) ? copy_tile<TEAM, 4, COLUMNS>(tile, matrix, stride, rows, columns)
                                        : copy_tile<TEAM, 1, COLUMNS>(tile, matrix, stride, rows, columns);
}

namespace twin {

template <int SPREADS, int TILE_M, int TILE_N, int DEPTH, int EACH_M, int EACH_N, int RESIDENT, int QUADS>
TWIN slide(const float* x, const float* weight, float* y, const float* bias, const float* gate, int rectify,
           int images, int height, int width, int channels, int places_down, int places_across, int filters,
           int size, int stride, int offset) {
  using Product = Pipeline<TILE_M, TILE_N, DEPTH, EACH_M, EACH_N, true>;
  // Four threads share a place, and each takes a quarter of the terms.
  constexpr int TEAM = Product::TEAM, PLACES = 4 * TILE_M / TEAM, WIDTH = QUADS ? 4 : 1;
  int period = SPREADS ? stride : 1, n = SPREADS ? channels : filters;
  int out_height = SPREADS ? height : places_down, out_width = SPREADS ? width : places_across;
  int index = blockIdx.x, j0 = take(index, blocks(n, TILE_N)) * TILE_N;
  int left = take(index, period), top = take(index, period), i0 = index * TILE_M;
  int down = blocks(out_height - top, period), across = blocks(out_width - left, period);
  int rows = images * down * across - i0;
  if (rows <= 0) return;
  int corner_y = top + offset, corner_x = left + offset, tap_y = take(corner_y, period), tap_x = take(corner_x, period);
  int taps_y = blocks(size - tap_y, period), taps_x = blocks(size - tap_x, period);
  const Geometry geom =
      SPREADS ? Geometry{x, places_down, places_across, filters, down, across, 1, corner_y, corner_x, taps_x, -1}
              : Geometry{x, height, width, channels, down, across, stride, -offset, -offset, size, 1};
  int k = taps_y * taps_x * geom.channels.count, line = threadIdx.x / 4, quarter = threadIdx.x % 4;
  Geometry::Place places[PLACES];
#pragma unroll
  for (int i = 0; i < PLACES; i++) places[i] = geom.place(i0 + line + i * TEAM / 4, line + i * TEAM / 4 < rows);

  Product product;
  product.run(k, [&](auto& stage, int first) {
#pragma unroll
    for (int run = 0; run < DEPTH; run += 4 * WIDTH) {
      int at = run + quarter * WIDTH;
      if (!QUADS && first + run >= k) break;
      Geometry::Term term = geom.term(first + at, first + at < k);
#pragma unroll
      for (int i = 0; i < PLACES; i++) geom.copy<WIDTH>(&stage.left[line + i * TEAM / 4][at], places[i], term);
    }
    if constexpr (SPREADS) {
      // Threads run along the columns, since shared memory would serve a column of the tile one at a time.
      constexpr int SHARERS = TEAM / DEPTH;
      int at = threadIdx.x / SHARERS, tap = first + at, filter = geom.channels.peel(tap);
      int tap_column = tap_x + geom.taps_across.peel(tap) * stride, tap_row = tap_y + tap * stride;
      const float* source = weight + (i64(tap_row * size + tap_column) * channels + j0) * filters + filter;
#pragma unroll
      for (int run = 0; run < TILE_N; run += SHARERS) {
        int j = run + threadIdx.x % SHARERS;
        copy_soon<1>(&stage.right[at][j], source + j * filters, first + at < k && j0 + j < n);
      }
    } else {
      copy_rows<TEAM, TILE_N>(stage.right, weight + i64(first) * n + j0, n, k - first, n - j0);
    }
  });
  product.store(y + j0, bias ? bias + j0 : bias, gate ? gate + j0 : gate, rectify, rows, n - j0, n, [&](int i) {
    int image = i0 + i;
    if (!SPREADS) return i64(image) * n;
    int column = geom.places_across.peel(image) * period + left, row = geom.places_down.peel(image) * period + top;
    return i64((image * height + row) * width + column) * n;
  });
}

template <int TILE_M, int TILE_N, int DEPTH, int EACH_M, int EACH_N, int RESIDENT, int QUADS>
TWIN correlate(const float* large, const float* small, float* out, int shards, int pieces, int length, int images,
               int height, int width, int channels, int places_down, int places_across, int filters, int size,
               int stride, int offset) {
  using Product = Pipeline<TILE_M, TILE_N, DEPTH, EACH_M, EACH_N, false>;
  // The threads that share a place divide the tile's terms among them.
  constexpr int TEAM = Product::TEAM, WIDTH = QUADS ? 4 : 1, SHARERS = TEAM / DEPTH, TERMS = TILE_M / WIDTH / SHARERS;
  static_assert(TEAM % DEPTH == 0 && TILE_M % (WIDTH * SHARERS) == 0);
  const Geometry geom{large, height, width, channels, places_down, places_across, stride, -offset, -offset, size, 1};
  int m = size * size * channels, places = images * places_down * places_across, matrix = blockIdx.x;
  int j0 = take(matrix, blocks(filters, TILE_N)) * TILE_N, i0 = take(matrix, blocks(m, TILE_M)) * TILE_M;
  int shard = matrix, start = take(shard, pieces) * length, k = min(length, places - start);
  start += shard * places;
  int line = threadIdx.x / SHARERS, own = threadIdx.x % SHARERS * WIDTH;
  Geometry::Term terms[TERMS];
#pragma unroll
  for (int i = 0; i < TERMS; i++) terms[i] = geom.term(i0 + own + i * SHARERS * WIDTH, i0 + own + i * SHARERS * WIDTH < m);

  Product product;
  product.run(k, [&](auto& stage, int first) {
    Geometry::Place place = geom.place(start + first + line, first + line < k);
#pragma unroll
    for (int i = 0; i < TERMS; i++) geom.copy<WIDTH>(&stage.left[line][own + i * SHARERS * WIDTH], place, terms[i]);
    copy_rows<TEAM, TILE_N>(stage.right, small + i64(start + first) * filters + j0, filters, k - first, filters - j0);
  });
  product.store(out + (i64(matrix) * m + i0) * filters + j0, nullptr, nullptr, false, m - i0, filters - j0, filters,
                [&](int i) { return i64(i) * filters; });
}

}  // namespace twin

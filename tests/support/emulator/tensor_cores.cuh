// Stands in for the header of this name, with what the PTX manual says of each instruction.
#pragma once
#include "common.cuh"

static int dot_of_words(unsigned a, unsigned b) {
  int sum = 0;
  for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(a >> shift) * (signed char)(b >> shift);
  return sum;
}

static void multiply_add(int (&sums)[4], const unsigned* upper, const unsigned* lower, const unsigned* column) {
  struct Given { unsigned rows[2][2], column[2]; };
  const Given* lanes = emulator::from_warp(Given{{{upper[0], upper[1]}, {lower[0], lower[1]}}, {column[0], column[1]}});
  int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int e = 0; e < 4; e++)
    for (int part = 0; part < 8; part++)
      sums[e] += dot_of_words(lanes[4 * g + part / 2].rows[e / 2][part % 2], lanes[4 * (2 * t + e % 2) + part / 2].column[part % 2]);
}

#if GENERATION == 90

alignas(128) static int shared_words[SHARED_BYTES / 4 + 1];
static int* dynamic_shared() { return shared_words; }

// Copies land at once, which is the worst time for a stage that somebody still reads.
struct Arrival {
  unsigned phase, awaited, threads, arrived;

  void set_up(unsigned count) { phase = awaited = arrived = 0, threads = count; }
  void arrive() { expect(0); }

  void expect(unsigned bytes) {
    if (arrived++ == threads) __builtin_trap();
    awaited += bytes, settle();
  }

  void settle() {
    if (arrived == threads && !awaited) phase++, arrived = 0;
  }

  void copy(int* target, const int* source, unsigned bytes) {
    if ((u64(target) | u64(source) | bytes) % 16 || 4 * (target - shared_words) + bytes > SHARED_BYTES) __builtin_trap();
    memcpy(target, source, bytes);
    awaited -= bytes, settle();
  }

  void wait(unsigned parity) {
    while (phase % 2 == parity) emulator::yield();
  }
};

template <int COUNT, bool IS_MORE>
static void keep_registers() {}

static struct { unsigned arrived, phase; } turns[2];

static void give_turn(int group) {
  if (++turns[group].arrived == 256) turns[group].arrived = 0, turns[group].phase++;
}

static void await_turn(int group) {
  unsigned phase = turns[group].phase;
  for (give_turn(group); turns[group].phase == phase;) emulator::yield();
}

static u64 describe(const int* codes, int chunk_stride, int group_stride) {
  return (codes - shared_words) / 4 | u64(chunk_stride / 4) << 16 | u64(group_stride / 4) << 32;
}

template <int TILES>
static void start_product(int (&sums)[TILES][4], u64 rows, u64 columns, int adds) {
  auto word = [](u64 factor, int row, int word) {
    auto field = [&](int shift) { return 4 * (factor >> shift & 0x3fff); };
    return shared_words[field(0) + word / 4 * field(16) + row / 8 * field(32) + row % 8 * 4 + word % 4];
  };
  for (int j = 0; j < TILES; j++)
    for (int e = 0; e < 4; e++) {
      int row = threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4 + e / 2 * 8, column = 8 * j + threadIdx.x % 4 * 2 + e % 2;
      if (!adds) sums[j][e] = 0;
      for (int i = 0; i < 8; i++) sums[j][e] += dot_of_words(word(rows, row, i), word(columns, column, i));
    }
}

template <int TILES>
static void pin(int (&)[TILES][4]) {}
static void open_products() {}
static void close_products() {}
static void await_products() {}

#endif

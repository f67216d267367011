// Counter-based randomness. Twin: counter.py, which explains it.
#pragma once
#include "common.cuh"

__device__ inline u64 draw(u64 key, u64 place) {
  u64 z = key + (place + 1) * 0x9e3779b97f4a7c15ull;
  z = (z ^ (z >> 30)) * 0xbf58476d1ce4e5b9ull;
  z = (z ^ (z >> 27)) * 0x94d049bb133111ebull;
  return z ^ (z >> 31);
}

__device__ inline i64 shuffled(u64 key, u64 place, u64 count) {
  constexpr int ROUNDS = 6;
  if (key == 0) return place;
  int half = 1;
  while (1ull << 2 * half < count) half++;
  u64 mask = (1ull << half) - 1, value = place;
  do {
    u64 left = value >> half, right = value & mask;
    for (int turn = 0; turn < ROUNDS; turn++) {
      u64 mixed = left ^ (draw(key, right * ROUNDS + turn) & mask);
      left = right;
      right = mixed;
    }
    value = left << half | right;
  } while (value >= count);
  return value;
}

// The cursor that says which examples a launch works on. Twin: batches.py.
#pragma once
#include "common.cuh"

struct Cursor {
  i64 key, start, valid, noise;

  __device__ explicit Cursor(const i64* words) : key(words[0]), start(words[1]), valid(words[2]), noise(words[3]) {}

  __device__ i64 real_examples(i64 shard, i64 examples) const { return min(max(valid - shard * examples, 0ll), examples); }
};

// A warp's sums T, from codes in registers. Include tensor_cores.cuh first.
#pragma once
#include "codes.cuh"

// For rows g and g + 8 and column g, as in `multiply_add`. The sums are exact, so a thread may hold any of
// the terms, as long as it holds the same ones of both factors.
template <int WORDS>
__device__ inline void sums_of(float (&sums)[4], const Codes<WORDS> (&rows)[2], const Codes<WORDS>& column) {
  int high[4] = {}, cross[4] = {};
#pragma unroll
  for (int word = 0; word < WORDS; word += 2) {
    multiply_add(high, rows[0].hi.at + word, rows[1].hi.at + word, column.hi.at + word);
    multiply_add(cross, rows[0].hi.at + word, rows[1].hi.at + word, column.lo.at + word);
    multiply_add(cross, rows[0].lo.at + word, rows[1].lo.at + word, column.hi.at + word);
  }
#pragma unroll
  for (int i = 0; i < 4; i++) sums[i] = float(high[i] * 256 + cross[i]);
}

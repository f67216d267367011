// The cursor that says which rows a launch works on. Twin: batches.py.
#pragma once
#include "common.cuh"

struct Cursor {
  i64 key, start, valid;
};

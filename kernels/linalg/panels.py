"""Lay the right factor of a CPU product out for the register tile."""

from typing import Any

from mesh.kernels.common.tile import LANES, MOST_VECTORS, TILE_ROWS, copy_lanes, transpose_four
from mesh.kernels.core.jit import F32, I64, F, inline

#: A packed block of B stays in the second cache, and a tile's rows of A in the first.
DEPTH_BLOCK, PACKED_FLOATS = 512, 1 << 17


@inline
def tile_shape(n: int) -> tuple[int, int, int]:
    """The vectors a row, the rows and the columns of a tile, for a product of n columns."""
    vectors = 1 if n <= LANES else 2 if n <= 2 * LANES else MOST_VECTORS
    return vectors, TILE_ROWS[vectors], vectors * LANES


@inline
def fill_offsets(out: I64, count: int, stride: int, first: int, end: int) -> None:
    """Places past the end repeat the last, so a ragged tile computes and stores that row again."""
    for i in range(count):
        out[i] = min(first + i, end - 1) * stride


@inline
def pack(b: F32, steps: I64, column: int, depth: int, width: int, columns: int, packed: Any) -> None:
    """Lay a block of B out as panels of `columns` columns, the last one padded with zeros."""
    for j0 in range(0, width, columns):
        panel, real = packed + j0 * depth, min(columns, width - j0)
        if column == 1:
            for term in range(depth):
                for j in range(0, columns, LANES):
                    copy_lanes(b + steps[term] + j0 + j, panel + term * columns + j, 0, real - j)
            continue
        for term in range(0, depth, 4):
            is_run = term + 4 <= depth
            for i in range(1, 4):
                is_run = is_run and steps[term + i] == steps[term] + i
            whole = real - real % 4 if is_run else 0
            for j in range(0, whole, 4):
                transpose_four(
                    b + steps[term] + (j0 + j) * column, column, panel + term * columns + j, columns
                )
            for i in range(term, min(term + 4, depth)):
                for j in range(whole, columns):
                    panel[i * columns + j] = b[steps[i] + (j0 + j) * column] if j < real else F(0)

"""The matrix product. Each element is one fma chain from zero over k ascending, then plus its bias."""

import numpy as np

from mesh.kernels.jit import inline, kernel
from mesh.kernels.tensor import Tensor
from mesh.kernels.tier import Floats, Launch, blocks_for
from mesh.kernels.tile import COLUMNS, ROWS, copy_row, multiply_tile

# A packed panel of B stays in the first cache, and a block of A in the second.
_DEPTH_BLOCK = 256
_ROW_BLOCK = 32 * ROWS
_COLUMN_BLOCK = 256

# CUDA tiles, largest first. The largest that still gives every multiprocessor a block is used.
_TILES = ((128, 128), (64, 64), (32, 32), (16, 16))
_ENOUGH_BLOCKS = 128


def matmul(a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None) -> Launch:
    """out = a b + bias, for matrices or stacks of them. `a` and `b` may have any strides."""
    if len(out.shape) == 2:
        a, b, out = a.broadcast(1), b.broadcast(1), out.broadcast(1)
    batches, m, k = a.shape
    n = b.shape[2]
    assert b.shape == (batches, k, n) and out.shape == (batches, m, n) and out.strides[2] == 1
    assert bias is None or bias.shape == (n,)
    blocks = {tile: batches * blocks_for(m, tile[0]) * blocks_for(n, tile[1]) for tile in _TILES}
    tile = next((t for t in _TILES if blocks[t] >= _ENOUGH_BLOCKS and t[0] < 2 * min(m, n)), _TILES[-1])
    layout = ("n" if a.strides[2] == 1 else "t") + ("n" if b.strides[2] == 1 else "t")
    arguments = (a, b, out, bias or out, bias is not None, batches, m, n, k)
    strides = (*a.strides, *b.strides, *out.strides[:2])
    return Launch(_matmul, f"matmul:matmul_{tile[0]}_{layout}", (*arguments, *strides), (blocks[tile],))


@kernel
def _matmul(
    a: Floats,
    b: Floats,
    c: Floats,
    bias: Floats,
    has_bias: int,
    batches: int,
    m: int,
    n: int,
    k: int,
    a_batch: int,
    a_row: int,
    a_step: int,
    b_batch: int,
    b_step: int,
    b_column: int,
    c_batch: int,
    c_row: int,
) -> None:
    spare = np.empty(min(k, _DEPTH_BLOCK) * min(n + COLUMNS, _COLUMN_BLOCK) + 16, np.float32)
    packed = spare[-np.int64(spare.ctypes.data) % 64 // 4 :]
    edge = np.zeros(ROWS * COLUMNS, np.float32)
    for batch in range(batches):
        for j0 in range(0, n, _COLUMN_BLOCK):
            width = min(_COLUMN_BLOCK, n - j0)
            for k0 in range(0, k, _DEPTH_BLOCK):
                depth = min(_DEPTH_BLOCK, k - k0)
                _pack(
                    b, batch * b_batch + k0 * b_step + j0 * b_column, b_step, b_column, depth, width, packed
                )
                for i0 in range(0, m, _ROW_BLOCK):
                    for j in range(0, width, COLUMNS):
                        columns = min(COLUMNS, width - j)
                        for i in range(i0, min(i0 + _ROW_BLOCK, m), ROWS):
                            rows = min(ROWS, m - i)
                            a_at = batch * a_batch + i * a_row + k0 * a_step
                            c_at = batch * c_batch + i * c_row + j0 + j
                            if rows == ROWS and columns == COLUMNS:
                                multiply_tile(
                                    a,
                                    a_at,
                                    packed,
                                    j * depth,
                                    c,
                                    c_at,
                                    a_row,
                                    a_step,
                                    c_row,
                                    ROWS,
                                    depth,
                                    k0 > 0,
                                )
                                continue
                            if k0 > 0:
                                _copy_block(c, c_at, c_row, edge, 0, COLUMNS, rows, columns)
                            multiply_tile(
                                a,
                                a_at,
                                packed,
                                j * depth,
                                edge,
                                0,
                                a_row,
                                a_step,
                                COLUMNS,
                                rows,
                                depth,
                                k0 > 0,
                            )
                            _copy_block(edge, 0, COLUMNS, c, c_at, c_row, rows, columns)
        if has_bias:
            for i in range(m):
                row = c[batch * c_batch + i * c_row :]
                for j in range(n):
                    row[j] += bias[j]


@inline
def _pack(b: Floats, at: int, step: int, column: int, depth: int, width: int, packed: Floats) -> None:
    """Lay a block of B out as panels of COLUMNS columns, the last one padded with zeros."""
    whole = width - width % COLUMNS if column == 1 else 0
    for term in range(depth):
        for j in range(0, whole, COLUMNS):
            copy_row(b, at + term * step + j, packed, j * depth + term * COLUMNS)
    for j in range(whole, width + -width % COLUMNS):
        target = (j - j % COLUMNS) * depth + j % COLUMNS
        for term in range(depth):
            value = b[np.uint64(at + term * step + j * column)] if j < width else np.float32(0)
            packed[np.uint64(target + term * COLUMNS)] = value


@inline
def _copy_block(
    source: Floats, at: int, stride: int, target: Floats, to: int, target_stride: int, rows: int, columns: int
) -> None:
    for i in range(rows):
        if columns == COLUMNS:
            copy_row(source, at + i * stride, target, to + i * target_stride)
        else:
            for j in range(columns):
                target[np.uint64(to + i * target_stride + j)] = source[np.uint64(at + i * stride + j)]

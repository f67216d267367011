"""The product of two matrices of bricks.

From zero and block by block, a result takes total = fma(T, scale scale', total); then its bias.
That treats both factors alike, and must: PyTorch picks a b or (b' a')' by their strides.
A long sum with few results is cut into pieces of whole blocks, which the fixed tree then adds.
"""

from typing import NamedTuple

import numpy as np

from mesh.kernels.common.tile import transpose_four
from mesh.kernels.core.jit import F32, I32, F, Team, blocks, inline, pointer_to, share
from mesh.kernels.core.manifest import Launch, kernel
from mesh.kernels.core.tensor import Tensor
from mesh.kernels.fixed16.bricks import BRICK, BRICK_ROWS, CHUNK, GROUP, PLANE, SCALES
from mesh.kernels.fixed16.codes import BLOCK
from mesh.kernels.fixed16.pairs import CHUNK_TERMS, COLUMNS, ROWS, add_scaled, left_pairs, right_pair
from mesh.kernels.linalg.matmul import C_EXTENT, MAX_PIECES

_SHORTEST_PIECE, _ENOUGH_RESULTS = 8, 1 << 21
# On a CPU, so many bricks of the right factor are unpacked at a time, of at most so many blocks.
_UNPACKED_BRICKS, _MOST_BLOCKS = 12, 4
_PANEL = BLOCK * COLUMNS + COLUMNS


class _Tile(NamedTuple):
    """A block of threads computes 128 rows of so many columns."""

    tile_n: int


def pieces_for(terms: int, results: int) -> int:
    """Into how many pieces a sum is cut. This is part of the numerics."""
    count = blocks(terms, BLOCK)
    wanted = max(1, min(count // _SHORTEST_PIECE, _ENOUGH_RESULTS // results, MAX_PIECES))
    return blocks(count, blocks(count, wanted))


def multiply(
    a: Tensor, b: Tensor, terms: int, out: Tensor, bias: Tensor | None = None, resume: bool = False
) -> Launch:
    """out = a b' + bias, for matrices or stacks of them. With `resume`, the totals go on from `out`."""
    return _launch(a, b, terms, out.widen(5).permute(1, 2, 0, 3, 4), bias, resume)


def multiply_in_pieces(a: Tensor, b: Tensor, terms: int, out: Tensor) -> Launch:
    """For stacks with one axis. `out` has a second one, with a matrix for each piece."""
    return _launch(a, b, terms, out.widen(5), None, False)


def _launch(a: Tensor, b: Tensor, terms: int, c: Tensor, bias: Tensor | None, resume: bool) -> Launch:
    (*_, pieces, _, n), count = c.shape, blocks(terms, BLOCK)
    length = blocks(count, pieces)
    assert (n == 1 or c.strides[4] == 1) and (pieces - 1) * length < count
    tile = _Tile(64 if n <= 64 else 128)
    return _product(a, b, c, bias, None, *c.shape, terms, length, False, resume, *c.strides[:4], tuning=tile)


@kernel(
    "outer * inner * pieces * blocks(m, 128) * blocks(n, tile_n)",
    reads={
        "a": f"outer * inner * blocks(m, {BRICK_ROWS}) * blocks(k, {BLOCK}) * {BRICK}",
        "b": f"outer * inner * blocks(n, {BRICK_ROWS}) * blocks(k, {BLOCK}) * {BRICK}",
        "bias": "n",
        "gate": C_EXTENT,
    },
    writes={"c": C_EXTENT},
    optional=("bias", "gate"),
    strided=("c", "gate"),
    tunings=(_Tile(64), _Tile(128)),
    tensor_cores=True,
    hopper_shared=f"12 * {4 * BRICK}",
    hopper_helpers=128,
    persistent=True,
)
def _product(
    team: Team, a: I32, b: I32, c: F32, bias: F32, gate: F32,
    outer: int, inner: int, pieces: int, m: int, n: int, k: int, length: int, rectify: int, resume: int,
    c_outer: int, c_inner: int, c_piece: int, c_row: int,
) -> None:  # fmt: skip
    """`rectify` and `gate` are as in the float32 product. A piece has `length` blocks."""
    panels = pointer_to(np.int32, team.scratch)
    strip = panels + _UNPACKED_BRICKS * BRICK_ROWS // COLUMNS * _PANEL
    totals = pointer_to(np.float32, strip + _MOST_BLOCKS * 8 * BLOCK)
    count, groups, across, stack = (
        blocks(k, BLOCK),
        blocks(m, 8),
        blocks(n, BRICK_ROWS),
        outer * inner * pieces,
    )
    # Threads divide the stack and the rows, unless unpacking B is the larger part of the work.
    own_groups, own_bricks = share(team, stack * groups), range(across)
    if stack == 1 and n >= m and (across % team.parts == 0 or across >= 8 * team.parts):
        own_groups, own_bricks = range(groups), share(team, across)
    for matrix in range(own_groups.start // groups, blocks(own_groups.stop, groups)):
        piece, place = matrix % pieces, matrix // pieces
        left, right = a + place * blocks(m, BRICK_ROWS) * count * BRICK, b + place * across * count * BRICK
        c_at = place // inner * c_outer + place % inner * c_inner + piece * c_piece
        start, end = piece * length, min(count, (piece + 1) * length)
        most_blocks = blocks(end - start, blocks(end - start, _MOST_BLOCKS))
        most_bricks = _UNPACKED_BRICKS // most_blocks
        for brick in range(own_bricks.start, own_bricks.stop, most_bricks):
            j0 = brick * BRICK_ROWS
            width = min(min(brick + most_bricks, own_bricks.stop) * BRICK_ROWS, n) - j0
            pitch = blocks(width, COLUMNS) * COLUMNS
            for first in range(start, end, most_blocks):
                depth = min(most_blocks, end - first)
                for j in range(0, width, COLUMNS):
                    source = right + ((brick + j // BRICK_ROWS) * count + first) * BRICK
                    for block in range(depth):
                        panel = panels + (j // COLUMNS * depth + block) * _PANEL
                        _unpack(source + block * BRICK, j % BRICK_ROWS, panel, totals)
                top = max(own_groups.start - matrix * groups, 0)
                for group in range(top, min(own_groups.stop - matrix * groups, groups)):
                    rows, at = min(8, m - 8 * group), c_at + 8 * group * c_row + j0
                    _begin(totals, pitch, c + at, c_row, rows if resume or first > start else 0, width)
                    source = left + ((group >> 3) * count + first) * BRICK
                    _extend(source, group & 7, rows, strip, panels, depth, k - first * BLOCK, totals, pitch)
                    is_last = first + depth == end
                    for i in range(rows):
                        line, target = totals + i * pitch, c + at + i * c_row
                        for j in range(width if is_last and bias else 0):
                            line[j] += bias[j0 + j]
                        for j in range(width if is_last and rectify else 0):
                            line[j] = F(0) if line[j] <= 0 else line[j]
                        for j in range(width if is_last and gate else 0):
                            value = line[j]
                            line[j] = F(0) if gate[at + i * c_row + j] <= 0 else value
                        for j in range(width):
                            target[j] = line[j]


@inline
def _unpack(brick: I32, first: int, panel: I32, spare: F32) -> None:
    """Some rows of a brick become a panel: a line of right pairs for each term, and then one of scales."""
    source, words = pointer_to(np.float32, brick + (first >> 3) * GROUP), pointer_to(np.int32, spare)
    for chunk in range(16):
        for row in range(0, COLUMNS, 4):
            at = (row >> 3) * GROUP + chunk * CHUNK + (row & 7) * 4
            transpose_four(source + at, 4, spare + 4 * chunk * COLUMNS + row, COLUMNS)
    for word in range(BLOCK // 4):
        highs, lows = words + word * COLUMNS, words + (BLOCK // 4 + word) * COLUMNS
        for byte in range(4):
            line = panel + (4 * word + byte) * COLUMNS
            for j in range(COLUMNS):
                line[j] = right_pair(np.int8(highs[j] >> 8 * byte), np.int8(lows[j] >> 8 * byte))
    for j in range(COLUMNS):
        panel[BLOCK * COLUMNS + j] = brick[SCALES + first + j]


@inline
def _begin(totals: F32, pitch: int, c: F32, c_row: int, resumed_rows: int, width: int) -> None:
    for j in range(8 * pitch):
        totals[j] = F(0)
    for i in range(resumed_rows):
        for j in range(width):
            totals[i * pitch + j] = c[i * c_row + j]


@inline
def _extend(
    bricks: I32, group: int, rows: int, strip: I32, panels: I32, depth: int, terms: int,
    totals: F32, pitch: int,
) -> None:  # fmt: skip
    """Add `depth` blocks of one group of rows to its totals."""
    for block in range(depth):
        codes = bricks + block * BRICK + group * GROUP
        left_pairs(codes, codes + PLANE, strip + block * 8 * BLOCK, 8 * BLOCK)
    for j in range(0, pitch, COLUMNS):
        for block in range(depth):
            panel = panels + (j // COLUMNS * depth + block) * _PANEL
            chunks = blocks(min(BLOCK, terms - block * BLOCK), CHUNK_TERMS)
            row_scales = pointer_to(np.float32, bricks + block * BRICK + SCALES + 8 * group)
            column_scales = pointer_to(np.float32, panel + BLOCK * COLUMNS)
            for i in range(0, rows, ROWS):
                left = strip + block * 8 * BLOCK + i * CHUNK_TERMS
                factors = left, CHUNK_TERMS, 8 * CHUNK_TERMS, panel, COLUMNS, chunks
                add_scaled(factors, row_scales + i, column_scales, totals + i * pitch + j, pitch)

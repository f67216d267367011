"""The matrix product. Each element is one fma chain from zero over k ascending, then plus its bias.

A long sum with few results is cut into pieces, each with its own chain, which the fixed tree then adds.
The rows of A and C and the terms of A and B may lie at offsets from a table, which makes it a convolution.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mesh.kernels.jit import F32, I32, I64, F, Team, inline, pointer_to, share
from mesh.kernels.manifest import Launch, blocks, kernel
from mesh.kernels.tensor import Tensor
from mesh.kernels.tile import LANES, MOST_VECTORS, TILE_ROWS, copy_lanes, multiply_tile, transpose_four
from mesh.kernels.tilings import TILINGS, Fetch, choose_tiling

MAX_PIECES = 256
_SHORTEST_PIECE = 256
_ENOUGH_RESULTS = 1 << 17
# A packed block of B stays in the second cache, and a tile's rows of A in the first.
_DEPTH_BLOCK, _PACKED_FLOATS = 512, 1 << 17


@dataclass(frozen=True)
class Table:
    """The offsets of an axis, in place of a stride."""

    offsets: Tensor
    #: The largest of them.
    reach: int
    #: Whether all are multiples of four; and whether they come in aligned runs of four neighbours.
    is_aligned: bool
    has_quads: bool


@dataclass(frozen=True)
class Matrix:
    """A stack of matrices in `data`. An axis with a table has stride 0, and `data` starts at its offset 0."""

    data: Tensor
    #: Two axes of the stack, rows and columns.
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    rows: Table | None = None
    columns: Table | None = None

    @staticmethod
    def of(value: "Tensor | Matrix") -> "Matrix":
        if isinstance(value, Matrix):
            return value
        wide = value.widen(4)
        return Matrix(
            value, wide.shape, tuple(s * (n > 1) for n, s in zip(wide.shape, wide.strides, strict=True))
        )

    def transpose(self) -> "Matrix":
        def swap(axes: tuple[int, ...]) -> tuple[int, ...]:
            return axes[0], axes[1], axes[3], axes[2]

        return Matrix(self.data, swap(self.shape), swap(self.strides), self.columns, self.rows)

    @property
    def reach(self) -> int:
        return sum(table.reach for table in (self.rows, self.columns) if table)

    @property
    def runs_along_columns(self) -> bool:
        return self.columns.has_quads if self.columns else self.strides[3] == 1

    @property
    def has_quads(self) -> bool:
        """Whether it can be read four aligned neighbours at a time."""
        matrix = self if self.runs_along_columns else self.transpose()
        return (
            matrix.runs_along_columns
            and (not matrix.rows or matrix.rows.is_aligned)
            and not any(n % 4 for n in (matrix.data.offset, matrix.shape[3], *matrix.strides[:3]))
        )


def pieces_for(terms: int, results: int) -> int:
    """Into how many pieces a sum is cut. This is part of the numerics."""
    wanted = max(1, min(terms // _SHORTEST_PIECE, _ENOUGH_RESULTS // results, MAX_PIECES))
    return blocks(terms, piece_length(terms, wanted))


def piece_length(terms: int, pieces: int) -> int:
    return 4 * blocks(terms, 4 * pieces)


def matmul(
    a: Tensor | Matrix, b: Tensor | Matrix, out: Tensor | Matrix, bias: Tensor | None = None
) -> Launch:
    """out = a b + bias, for matrices or stacks of them, with any strides but that of out's columns."""
    return _launch(Matrix.of(a), Matrix.of(b), Matrix.of(out), bias, 1, 0)


def matmul_in_pieces(a: Tensor | Matrix, b: Tensor | Matrix, out: Tensor) -> Launch:
    """For stacks with one axis. `out` has a second one, with a matrix for each piece."""
    stack, pieces, m, n = out.shape
    c = Matrix.of(out.reshape(stack, -1).narrow(1, 0, m * n))
    c = replace(c, data=out, shape=(1, stack, m, n), strides=(0, pieces * m * n, n, 1))
    return _launch(Matrix.of(a), Matrix.of(b), c, None, pieces, m * n)


def _launch(a: Matrix, b: Matrix, c: Matrix, bias: Tensor | None, pieces: int, c_piece: int) -> Launch:
    (outer, inner, m, k), n = a.shape, b.shape[3]
    assert b.shape == (outer, inner, k, n) and c.shape == (outer, inner, m, n)
    assert (n == 1 or c.strides[3] == 1) and not b.columns and not c.columns
    tables = a.rows, a.columns, b.rows, c.rows
    fetch = (
        Fetch.SINGLES if not (a.has_quads and b.has_quads) else Fetch.TABLES if any(tables) else Fetch.QUADS
    )
    a_along_k = a.runs_along_columns or (not a.transpose().runs_along_columns and m > k)
    b_along_k = not b.runs_along_columns and b.transpose().runs_along_columns
    length = piece_length(k, pieces)
    return product(
        *(a.data, b.data, c.data, bias, None, *(table.offsets if table else None for table in tables)),
        *(outer, inner, pieces, m, n, k, length, False),
        *(*a.strides, a.reach, *b.strides, b.reach, *c.strides[:3], c_piece, c.reach),
        tuning=choose_tiling(outer * inner * pieces, m, n, length, a_along_k, b_along_k, fetch),
    )


_C_EXTENT = (
    "(outer - 1) * c_outer + (inner - 1) * c_inner + (pieces - 1) * c_piece + (m - 1) * c_row + c_reach + n"
)


@kernel(
    "outer * inner * pieces * blocks(m, tile_m) * blocks(n, tile_n)",
    block="tile_m // each_m * (tile_n // each_n)",
    resident="resident",
    reads={
        "a": "(k > 0) * ((outer - 1) * a_outer + (inner - 1) * a_inner + (m - 1) * a_row + (k - 1) * a_step"
        " + a_reach + 1)",
        "b": "(k > 0) * ((outer - 1) * b_outer + (inner - 1) * b_inner + (k - 1) * b_step"
        " + (n - 1) * b_column + b_reach + 1)",
        "bias": "n",
        "gate": _C_EXTENT,
        "a_rows": "m",
        "a_terms": "k",
        "b_terms": "k",
        "c_rows": "m",
    },
    writes={"c": _C_EXTENT},
    optional=("bias", "gate", "a_rows", "a_terms", "b_terms", "c_rows"),
    strided=("a", "b", "c", "gate"),
    tunings=TILINGS,
)
def product(
    team: Team,
    a: F32, b: F32, c: F32, bias: F32, gate: F32, a_rows: I32, a_terms: I32, b_terms: I32, c_rows: I32,
    outer: int, inner: int, pieces: int, m: int, n: int, k: int, length: int, rectify: int,
    a_outer: int, a_inner: int, a_row: int, a_step: int, a_reach: int,
    b_outer: int, b_inner: int, b_step: int, b_column: int, b_reach: int,
    c_outer: int, c_inner: int, c_row: int, c_piece: int, c_reach: int,
) -> None:  # fmt: skip
    """With `rectify`, relu follows. With `gate`, which lies as C does, a result is 0 where that is <= 0."""
    vectors = 1 if n <= LANES else 2 if n <= 2 * LANES else MOST_VECTORS
    rows, columns, nothing = TILE_ROWS[vectors], vectors * LANES, pointer_to(np.float32, 0)
    packed, a_offsets = team.scratch, pointer_to(np.int64, team.scratch + _PACKED_FLOATS)
    c_offsets, a_steps, b_steps = a_offsets + 16, a_offsets + 32, a_offsets + 32 + _DEPTH_BLOCK
    # Threads divide the stack and the rows, unless packing B is the larger part of the work.
    tiles, stack = -(-m // rows), outer * inner * pieces
    own_tiles, own_panels = share(team, stack * tiles), range(-(-n // columns))
    if stack == 1 and n >= m and len(own_panels) % team.parts == 0:
        own_tiles, own_panels = range(tiles), share(team, len(own_panels))
    for matrix in range(own_tiles.start // tiles, -(-own_tiles.stop // tiles)):
        piece, second, first = matrix % pieces, matrix // pieces % inner, matrix // pieces // inner
        left, right = a + first * a_outer + second * a_inner, b + first * b_outer + second * b_inner
        c_at = first * c_outer + second * c_inner + piece * c_piece
        top = max(own_tiles.start - matrix * tiles, 0) * rows
        bottom = min((own_tiles.stop - matrix * tiles) * rows, m)
        k_start, k_end = piece * length, min(k, (piece + 1) * length)
        turns = max(1, -(-(k_end - k_start) // _DEPTH_BLOCK))
        most_depth = max(1, -(-(k_end - k_start) // turns))
        most_width, j_end = (
            _PACKED_FLOATS // most_depth // columns * columns,
            min(n, own_panels.stop * columns),
        )
        for j0 in range(own_panels.start * columns, j_end, most_width):
            width = min(most_width, j_end - j0)
            for turn in range(turns):
                k0, is_last = k_start + turn * most_depth, turn == turns - 1
                depth = min(most_depth, k_end - k0)
                _offsets(a_steps, depth, a_terms, a_step, k0, k)
                _offsets(b_steps, depth, b_terms, b_step, k0, k)
                _pack(right + j0 * b_column, b_steps, b_column, depth, width, columns, packed)
                for i in range(top, bottom, rows):
                    _offsets(a_offsets, rows, a_rows, a_row, i, m)
                    _offsets(c_offsets, rows, c_rows, c_row, i, m)
                    for j in range(j0, j0 + width, columns):
                        tile = (
                            left, a_offsets, a_steps, packed + (j - j0) * depth, depth,
                            c + c_at + j, c_offsets, min(columns, n - j), turn > 0,
                            bias + j if is_last and bias else nothing, is_last and rectify != 0,
                            gate + c_at + j if is_last and gate else nothing,
                        )  # fmt: skip
                        multiply_tile(vectors, tile)


@inline
def _offsets(out: I64, count: int, table: I32, stride: int, first: int, end: int) -> None:
    """Places past the end repeat the last, so a ragged tile computes and stores that row again."""
    for i in range(count):
        place = min(first + i, end - 1)
        out[i] = table[place] if table else place * stride


@inline
def _pack(b: F32, steps: I64, column: int, depth: int, width: int, columns: int, packed: Any) -> None:
    """Lay a block of B out as panels of `columns` columns, the last one padded with zeros."""
    for j0 in range(0, width, columns):
        panel, real = packed + j0 * depth, min(columns, width - j0)
        if column == 1:
            for term in range(depth):
                for j in range(0, columns, LANES):
                    copy_lanes(b + steps[term] + j0 + j, panel + term * columns + j, real - j)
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

"""The matrix product. Each element is one fma chain from zero over k ascending, then plus its bias.

A long sum with few results is cut into pieces, each with its own chain, which the fixed tree then adds.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from mesh.kernels.common.tile import LANES, copy_lanes, multiply_tile
from mesh.kernels.common.tilings import TILINGS, choose_tiling
from mesh.kernels.core.jit import F32, Team, blocks, inline, pointer_to, share
from mesh.kernels.core.manifest import Launch, kernel
from mesh.kernels.core.tensor import Tensor
from mesh.kernels.linalg.panels import DEPTH_BLOCK, PACKED_FLOATS, fill_offsets, pack, tile_shape

MAX_PIECES = 256
_SHORTEST_PIECE = 256
_ENOUGH_RESULTS = 1 << 17


def pieces_for(terms: int, results: int, enough: int = _ENOUGH_RESULTS) -> int:
    """Into how many pieces a sum is cut. This is part of the numerics."""
    wanted = max(1, min(terms // _SHORTEST_PIECE, enough // results, MAX_PIECES))
    return blocks(terms, piece_length(terms, wanted))


def piece_length(terms: int, pieces: int) -> int:
    return 4 * blocks(terms, 4 * pieces)


def matmul(a: Tensor, b: Tensor, out: Tensor, bias: Tensor | None = None, resume: bool = False) -> Launch:
    """out = a b + bias, for matrices or stacks of them, with any strides but that of out's columns.

    With `resume`, the chains go on from `out`, so a sum in several launches has the bits of one.
    """
    return _launch(_stacked(a), _stacked(b), out.widen(5).permute(1, 2, 0, 3, 4), bias, resume)


def matmul_in_pieces(a: Tensor, b: Tensor, out: Tensor) -> Launch:
    """For stacks with one axis. `out` has a second one, with a matrix for each piece."""
    return _launch(_stacked(a), _stacked(b), out.widen(5), None, False)


def _stacked(matrices: Tensor) -> Tensor:
    """With two axes of the stack, and stride 0 along every axis of length 1."""
    wide = matrices.widen(4)
    return replace(wide, strides=tuple(s * (n > 1) for n, s in zip(wide.shape, wide.strides, strict=True)))


def _has_quads(matrices: Tensor) -> bool:
    """Whether they can be read four aligned neighbours at a time."""
    rows = matrices if matrices.strides[3] == 1 else matrices.transpose()
    return rows.strides[3] == 1 and not any(n % 4 for n in (rows.offset, rows.shape[3], *rows.strides[:3]))


def _launch(a: Tensor, b: Tensor, c: Tensor, bias: Tensor | None, resume: bool) -> Launch:
    (outer, inner, m, k), n, pieces = a.shape, b.shape[3], c.shape[2]
    assert b.shape == (outer, inner, k, n) and c.shape == (outer, inner, pieces, m, n)
    assert n == 1 or c.strides[4] == 1
    a_along_k = a.strides[3] == 1 or (a.strides[2] != 1 and m > k)
    b_along_k = b.strides[3] != 1 and b.strides[2] == 1
    length, quads = piece_length(k, pieces), _has_quads(a) and _has_quads(b)
    if resume and (a_along_k or b_along_k):
        a_along_k = b_along_k = quads = False
    return (_resumed_product if resume else product)(
        *(a, b, c, bias, None, outer, inner, pieces, m, n, k, length, False),
        *(*a.strides, *b.strides, *c.strides[:4]),
        tuning=choose_tiling(outer * inner * pieces, m, n, length, a_along_k, b_along_k, quads),
    )


C_EXTENT = "(outer - 1) * c_outer + (inner - 1) * c_inner + (pieces - 1) * c_piece + (m - 1) * c_row + n"
_product_kernel = partial(
    kernel,
    "outer * inner * pieces * blocks(m, tile_m) * blocks(n, tile_n)",
    block="tile_m // each_m * (tile_n // each_n)",
    resident="resident",
    reads={
        "a": "(outer - 1) * a_outer + (inner - 1) * a_inner + (m - 1) * a_row + (k - 1) * a_step + 1",
        "b": "(outer - 1) * b_outer + (inner - 1) * b_inner + (k - 1) * b_step + (n - 1) * b_column + 1",
        "bias": "n",
        "gate": C_EXTENT,
    },
    writes={"c": C_EXTENT},
    optional=("bias", "gate"),
    strided=("a", "b", "c", "gate"),
)


@_product_kernel(tunings=TILINGS)
def product(
    team: Team, a: F32, b: F32, c: F32, bias: F32, gate: F32,
    outer: int, inner: int, pieces: int, m: int, n: int, k: int, length: int, rectify: int,
    a_outer: int, a_inner: int, a_row: int, a_step: int,
    b_outer: int, b_inner: int, b_step: int, b_column: int,
    c_outer: int, c_inner: int, c_piece: int, c_row: int,
) -> None:  # fmt: skip
    """With `rectify`, relu follows. With `gate`, which lies as C does, a result is 0 where that is <= 0."""
    _multiply(
        team, a, b, c, bias, gate, outer, inner, pieces, m, n, k, length, rectify, False,
        a_outer, a_inner, a_row, a_step, b_outer, b_inner, b_step, b_column, c_outer, c_inner, c_piece, c_row,
    )  # fmt: skip


@_product_kernel(tunings=[each for each in TILINGS if not (each.a_along_k or each.b_along_k)])
def _resumed_product(
    team: Team, a: F32, b: F32, c: F32, bias: F32, gate: F32,
    outer: int, inner: int, pieces: int, m: int, n: int, k: int, length: int, rectify: int,
    a_outer: int, a_inner: int, a_row: int, a_step: int,
    b_outer: int, b_inner: int, b_step: int, b_column: int,
    c_outer: int, c_inner: int, c_piece: int, c_row: int,
) -> None:  # fmt: skip
    """Its tunings suit a gradient's sum over rows."""
    _multiply(
        team, a, b, c, bias, gate, outer, inner, pieces, m, n, k, length, rectify, True,
        a_outer, a_inner, a_row, a_step, b_outer, b_inner, b_step, b_column, c_outer, c_inner, c_piece, c_row,
    )  # fmt: skip


@inline
def _multiply(
    team: Team, a: F32, b: F32, c: F32, bias: F32, gate: F32,
    outer: int, inner: int, pieces: int, m: int, n: int, k: int, length: int, rectify: int, resume: bool,
    a_outer: int, a_inner: int, a_row: int, a_step: int,
    b_outer: int, b_inner: int, b_step: int, b_column: int,
    c_outer: int, c_inner: int, c_piece: int, c_row: int,
) -> None:  # fmt: skip
    (vectors, rows, columns), nothing = tile_shape(n), pointer_to(np.float32, 0)
    packed, a_offsets = team.scratch, pointer_to(np.int64, team.scratch + PACKED_FLOATS)
    c_offsets, a_steps, b_steps = a_offsets + 16, a_offsets + 32, a_offsets + 32 + DEPTH_BLOCK
    strip = pointer_to(np.float32, b_steps + DEPTH_BLOCK)
    # Threads divide the stack and the rows, unless packing B is the larger part of the work.
    tiles, stack = blocks(m, rows), outer * inner * pieces
    own_tiles, own_panels = share(team, stack * tiles), range(blocks(n, columns))
    if stack == 1 and n >= m and len(own_panels) % team.parts == 0:
        own_tiles, own_panels = range(tiles), share(team, len(own_panels))
    for matrix in range(own_tiles.start // tiles, blocks(own_tiles.stop, tiles)):
        piece, second, first = matrix % pieces, matrix // pieces % inner, matrix // pieces // inner
        left, right = a + first * a_outer + second * a_inner, b + first * b_outer + second * b_inner
        c_at = first * c_outer + second * c_inner + piece * c_piece
        top = max(own_tiles.start - matrix * tiles, 0) * rows
        bottom = min((own_tiles.stop - matrix * tiles) * rows, m)
        k_start, k_end = piece * length, min(k, (piece + 1) * length)
        turns = max(1, blocks(k_end - k_start, DEPTH_BLOCK))
        most_depth = max(1, blocks(k_end - k_start, turns))
        most_width = PACKED_FLOATS // most_depth // columns * columns
        j_end = min(n, own_panels.stop * columns)
        for j0 in range(own_panels.start * columns, j_end, most_width):
            width = min(most_width, j_end - j0)
            for turn in range(turns):
                k0, is_last = k_start + turn * most_depth, turn == turns - 1
                depth = min(most_depth, k_end - k0)
                # A transposed A's terms lie far apart, and would leave the cache between two panels.
                is_copied = a_row == 1 and depth * a_step >= PACKED_FLOATS and rows <= LANES < width // 8
                if is_copied:
                    fill_offsets(a_steps, depth, LANES, 0, depth)
                else:
                    fill_offsets(a_steps, depth, a_step, k0, k)
                fill_offsets(b_steps, depth, b_step, k0, k)
                pack(right + j0 * b_column, b_steps, b_column, depth, width, columns, packed)
                for i in range(top, bottom, rows):
                    fill_offsets(a_offsets, rows, a_row, i, m)
                    fill_offsets(c_offsets, rows, c_row, i, m)
                    for term in range(depth if is_copied else 0):
                        copy_lanes(left + (k0 + term) * a_step + i, strip + term * LANES, 0, min(rows, m - i))
                    start = strip + -i if is_copied else left
                    for j in range(j0, j0 + width, columns):
                        factors = start, a_offsets, 1, 0, a_steps, packed + (j - j0) * depth, 1, depth
                        finish = (
                            c + c_at + j, c_offsets, min(columns, n - j), turn > 0 or resume,
                            bias + j if is_last and bias else nothing, is_last and rectify != 0,
                            gate + c_at + j if is_last and gate else nothing,
                        )  # fmt: skip
                        multiply_tile(vectors, factors, finish)

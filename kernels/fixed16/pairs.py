"""The register tile of the CPU's fixed16 products, emitted as LLVM vector code.

A word holds a left code as the int16 pair (q, hi), and a right one as (hi, lo). Their dot product is one
term of the sum T, and one lane of `vpdpwssd` or `pmaddwd`. Other processors multiply and add.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from mesh.kernels.common.tile import LANES, MOST_VECTORS, Emitter
from mesh.kernels.core.jit import I32, inline, intrinsic, pointer_to

#: A tile's rows and columns, and the terms that lie together in a row of the left factor.
ROWS, COLUMNS, CHUNK_TERMS = 2 * MOST_VECTORS, 2 * LANES, 16

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_WORDS, _FLOATS = ir.VectorType(_I32, LANES), ir.VectorType(ir.FloatType(), LANES)
_HALVES, _WIDE = ir.VectorType(ir.IntType(16), 2 * LANES), ir.VectorType(_I32, 2 * LANES)


@inline
def right_pair(hi: Any, lo: Any) -> Any:
    return np.int32(hi & 0xFFFF | lo << 16)


@inline
def left_pairs(hi: I32, lo: I32, out: I32, count: int) -> None:
    """From `count` bytes of each plane."""
    highs, lows = pointer_to(np.int8, hi), pointer_to(np.int8, lo)
    for i in range(count):
        out[i] = np.int32(256 * highs[i] + lows[i] & 0xFFFF | highs[i] << 16)


@inline
def right_pairs(hi: I32, lo: I32, out: I32, count: int) -> None:
    highs, lows = pointer_to(np.int8, hi), pointer_to(np.int8, lo)
    for i in range(count):
        out[i] = right_pair(highs[i], lows[i])


def _sums(builder: Any, factors: Any) -> dict[tuple[int, int], Any]:
    """`factors` are (a, a_row, a_chunk, b, b_term, chunks): two pointers with their strides, and a count."""
    emitter, (a, a_row, a_chunk, b, b_term, chunks) = Emitter(builder), cgutils.unpack_tuple(builder, factors)
    cells = {(i, j): cgutils.alloca_once_value(builder, _WORDS(None)) for i in range(ROWS) for j in range(2)}

    def widened(words: Any) -> Any:
        return builder.sext(builder.bitcast(words, _HALVES), _WIDE)

    def dots(left: Any, right: Any) -> Any:
        products = builder.mul(left, right)
        even, odd = (_WORDS(list(range(first, 2 * LANES, 2))) for first in range(2))
        return builder.add(*(builder.shuffle_vector(products, products, lanes) for lanes in (even, odd)))

    with cgutils.for_range(builder, chunks) as chunk, cgutils.for_range(builder, _I64(CHUNK_TERMS)) as loop:
        term = builder.add(builder.mul(chunk.index, _I64(CHUNK_TERMS)), loop.index)
        line = emitter.at(b, builder.mul(term, b_term))
        right = [widened(builder.load(_words_at(emitter, line, j), align=4)) for j in range(2)]
        column = emitter.at(a, builder.add(builder.mul(chunk.index, a_chunk), loop.index))
        for i in range(ROWS):
            left = widened(emitter.splat(builder.load(emitter.at(column, builder.mul(_I64(i), a_row)))))
            for j in range(2):
                builder.store(builder.add(builder.load(cells[i, j]), dots(left, right[j])), cells[i, j])
    return {place: builder.load(cell) for place, cell in cells.items()}


def _words_at(emitter: Emitter, pointer: Any, vector: int) -> Any:
    return emitter.builder.bitcast(emitter.at(pointer, vector * LANES), _WORDS.as_pointer())


@intrinsic
def store_sums(_typing: Any, factors: Any, out: Any, out_row: Any) -> Any:
    """out = T, as int32."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        emitter = Emitter(builder)
        for (i, j), total in _sums(builder, values[0]).items():
            row = emitter.at(values[1], builder.mul(_I64(i), values[2]))
            builder.store(total, _words_at(emitter, row, j), align=4)

    return types.void(factors, out, types.int64), emit


@intrinsic
def add_scaled(
    _typing: Any, factors: Any, row_scales: Any, column_scales: Any, out: Any, out_row: Any
) -> Any:
    """out = fma(T, row's scale times column's, out)."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        emitter = Emitter(builder)
        for (i, j), total in _sums(builder, values[0]).items():
            row = emitter.at(values[3], builder.mul(_I64(i), values[4]))
            left = emitter.splat(builder.load(emitter.at(values[1], i)))
            scale = builder.fmul(left, emitter.load(values[2], j, None))
            grown = emitter.fma(builder.sitofp(total, _FLOATS), scale, emitter.load(row, j, None))
            emitter.store(grown, row, j, None)

    return types.void(factors, row_scales, column_scales, out, types.int64), emit

"""The register tile at the heart of the CPU matrix product, emitted as LLVM vector code."""

from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils

from mesh.kernels.core.jit import intrinsic


def _vector_shape() -> tuple[int, int]:
    """Floats a vector, and the most vectors a row that leave registers for one row of B and one A."""
    features = config.CPU_FEATURES
    if features is None:
        features = binding.get_host_cpu_features().flatten()
    if "+avx512f" in features:
        return 16, 4
    return (8, 2) if "+avx" in features else (4, 4 if "+neon" in features else 2)


LANES, MOST_VECTORS = _vector_shape()
#: A tile's rows, by its vectors a row. Narrow tiles need more, to keep enough chains in flight.
TILE_ROWS = (0, 10, 8, 0, 6) if MOST_VECTORS == 4 else (0, 10, 6)

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_VECTOR, _INDICES = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_I32, LANES)
_ZERO = ir.Constant(_VECTOR, None)


class Emitter:
    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def at(self, pointer: Any, offset: Any) -> Any:
        return self.builder.gep(pointer, [_I64(offset) if isinstance(offset, int) else offset])

    def vector_at(self, pointer: Any, vector: int) -> Any:
        return self.builder.bitcast(self.at(pointer, vector * LANES), _VECTOR.as_pointer())

    def splat(self, scalar: Any) -> Any:
        empty = ir.Constant(ir.VectorType(scalar.type, LANES), None)
        first = self.builder.insert_element(empty, scalar, _I32(0))
        return self.builder.shuffle_vector(first, first, ir.Constant(_INDICES, None))

    def mask(self, columns: Any, vector: int) -> Any:
        lanes = ir.Constant(_INDICES, [vector * LANES + lane for lane in range(LANES)])
        return self.builder.icmp_signed("<", lanes, self.splat(self.builder.trunc(columns, _I32)))

    def call(self, name: str, result: Any, *arguments: Any) -> Any:
        kind = ir.FunctionType(result, [argument.type for argument in arguments])
        return self.builder.call(cgutils.get_or_insert_function(self.builder.module, kind, name), arguments)

    def load(self, pointer: Any, vector: int, mask: Any) -> Any:
        address = self.vector_at(pointer, vector)
        if mask is None:
            return self.builder.load(address, align=4)
        return self.call(f"llvm.masked.load.v{LANES}f32.p0", _VECTOR, address, _I32(4), mask, _ZERO)

    def store(self, value: Any, pointer: Any, vector: int, mask: Any) -> None:
        address = self.vector_at(pointer, vector)
        if mask is None:
            self.builder.store(value, address, align=4)
        else:
            self.call(f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, address, _I32(4), mask)

    def fma(self, a: Any, b: Any, c: Any) -> Any:
        return self.call(f"llvm.fma.v{LANES}f32", _VECTOR, a, b, c)

    def prefetch(self, pointer: Any, vector: int) -> None:
        self.call("llvm.prefetch.p0", ir.VoidType(), self.vector_at(pointer, vector), *map(_I32, (0, 3, 1)))

    def tile(self, vectors: int, factors: Any, finish: Any, is_whole: bool) -> None:
        (a, a_rows, row_gap, run_gap, a_terms, b, runs, depth) = factors
        (c, c_rows, columns, resume, bias, rectify, gate) = finish
        builder, rows, across = self.builder, range(TILE_ROWS[vectors]), range(vectors)
        # Without AVX-512, a masked store takes as long as dozens of products.
        masks = [None if is_whole else self.mask(columns, j) for j in across]
        sums = {(i, j): cgutils.alloca_once_value(builder, _ZERO) for i in rows for j in across}

        def row_of(matrix: Any, offsets: Any, i: Any) -> Any:
            return self.at(matrix, builder.load(self.at(offsets, i)))

        def each(change: Any) -> None:
            for (i, j), cell in sums.items():
                builder.store(change(builder.load(cell), i, j), cell)

        def unless_positive(test: Any, value: Any) -> Any:
            return builder.select(builder.fcmp_ordered("<=", test, _ZERO), _ZERO, value)

        # The tile's end finds its lines in the cache.
        for i, j in sums:
            self.prefetch(row_of(c, c_rows, i), j)
        with builder.if_then(cgutils.is_not_null(builder, gate)):
            for i, j in sums:
                self.prefetch(row_of(gate, c_rows, i), j)
        with builder.if_then(resume):
            each(lambda _, i, j: self.load(row_of(c, c_rows, i), j, masks[j]))
        with cgutils.for_range(builder, runs) as run:
            offsets = self.at(a_rows, builder.mul(run.index, run_gap))
            starts = [row_of(a, offsets, builder.mul(_I64(i), row_gap)) for i in rows]
            first = builder.mul(run.index, depth)
            with cgutils.for_range(builder, depth) as loop:
                term = self.at(b, builder.mul(builder.add(first, loop.index), _I64(vectors * LANES)))
                right = [builder.load(self.vector_at(term, j), align=4) for j in across]
                along = builder.load(self.at(a_terms, loop.index))
                for i in rows:
                    left = self.splat(builder.load(self.at(starts[i], along)))
                    for j in across:
                        grown = self.fma(left, right[j], builder.load(sums[i, j]))
                        builder.store(grown, sums[i, j])
        with builder.if_then(cgutils.is_not_null(builder, bias)):
            each(lambda value, _, j: builder.fadd(value, self.load(bias, j, masks[j])))
        with builder.if_then(rectify):
            each(lambda value, _i, _j: unless_positive(value, value))
        with builder.if_then(cgutils.is_not_null(builder, gate)):
            each(lambda value, i, j: unless_positive(self.load(row_of(gate, c_rows, i), j, masks[j]), value))
        for i in rows:
            target = row_of(c, c_rows, i)
            for j in across:
                self.store(builder.load(sums[i, j]), target, j, masks[j])


@intrinsic
def multiply_tile(_typing: Any, vectors: Any, factors: Any, finish: Any) -> Any:
    """Extend the fma chains of a tile of C by `runs` x `depth` terms, from zero unless `resume`; finish them.

    `factors` are (a, a_rows, row_gap, run_gap, a_terms, b, runs, depth), and `finish` is (c, c_rows, columns,
    resume, bias, rectify, gate). Rows and terms are tables of offsets. A has one for each row and run, which
    lie the gaps apart. B is packed, `vectors` vectors a term.
    """

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        factors, finish = (cgutils.unpack_tuple(builder, value) for value in values[1:])
        for count in (count for count, rows in enumerate(TILE_ROWS) if rows):
            with (
                builder.if_then(builder.icmp_signed("==", values[0], _I64(count))),
                builder.if_else(builder.icmp_signed("==", finish[2], _I64(count * LANES))) as branches,
            ):
                for branch, is_whole in zip(branches, (True, False), strict=True):
                    with branch:
                        Emitter(builder).tile(count, factors, finish, is_whole)

    return types.void(types.int64, factors, finish), emit


@intrinsic
def copy_lanes(_typing: Any, source: Any, target: Any, first: Any, end: Any) -> Any:
    """Fill one vector from `source`, but with zeros before lane `first` and from lane `end` on."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        emitter = Emitter(builder)
        mask = builder.and_(builder.not_(emitter.mask(values[2], 0)), emitter.mask(values[3], 0))
        value = emitter.load(values[0], 0, mask)
        builder.store(value, emitter.vector_at(values[1], 0), align=4)

    return types.void(source, target, types.int64, types.int64), emit


@intrinsic
def sum_lanes(_typing: Any, source: Any, stride: Any, rows: Any, target: Any) -> Any:
    """Add one vector of each row, in order and from zero."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        emitter, total = Emitter(builder), cgutils.alloca_once_value(builder, _ZERO)
        with cgutils.for_range(builder, values[2]) as row:
            term = emitter.load(emitter.at(values[0], builder.mul(row.index, values[1])), 0, None)
            builder.store(builder.fadd(builder.load(total), term), total)
        emitter.store(builder.load(total), values[3], 0, None)

    return types.void(source, types.int64, types.int64, target), emit


@intrinsic
def transpose_four(_typing: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> Any:
    """Copy four rows of four floats, as columns."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> None:
        quad = ir.VectorType(ir.FloatType(), 4)

        def row(side: int, i: int) -> Any:
            start = builder.gep(values[side], [builder.mul(_I64(i), values[side + 1])])
            return builder.bitcast(start, quad.as_pointer())

        def pick(first: Any, second: Any, *lanes: int) -> Any:
            return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(_I32, len(lanes)), lanes))

        rows = [builder.load(row(0, i), align=4) for i in range(4)]
        top, bottom = pick(rows[0], rows[1], *range(8)), pick(rows[2], rows[3], *range(8))
        for i in range(4):
            builder.store(pick(top, bottom, i, 4 + i, 8 + i, 12 + i), row(2, i), align=4)

    return types.void(source, types.int64, target, types.int64), emit

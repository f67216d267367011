"""The register tile at the heart of the CPU matrix product, emitted as LLVM vector code."""

from typing import Any

from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils

from mesh.kernels.jit import intrinsic


def _vector_shape() -> tuple[int, int]:
    """Floats a vector, and vectors a row: as many as leave registers for one row of B and one A."""
    features = config.CPU_FEATURES
    if features is None:
        features = binding.get_host_cpu_features().flatten()
    if "+avx512f" in features:
        return 16, 4
    return (8, 2) if "+avx" in features else (4, 4 if "+neon" in features else 2)


_LANES, _VECTORS = _vector_shape()
ROWS = 6
COLUMNS = _LANES * _VECTORS

_I32, _I64 = ir.IntType(32), ir.IntType(64)
_VECTOR = ir.VectorType(ir.FloatType(), _LANES)


def _at(builder: Any, pointer: Any, offset: Any) -> Any:
    return builder.gep(pointer, [_I64(offset) if isinstance(offset, int) else offset])


def _vector_at(builder: Any, pointer: Any, vector: int) -> Any:
    return builder.bitcast(_at(builder, pointer, vector * _LANES), _VECTOR.as_pointer())


def _starts(context: Any, builder: Any, signature: Any, arguments: Any) -> list[Any]:
    """For each array among the arguments, the address of the element that the next argument indexes."""
    return [
        _at(builder, context.make_array(kind)(context, builder, arguments[i]).data, arguments[i + 1])
        for i, kind in enumerate(signature.args)
        if isinstance(kind, types.Array)
    ]


@intrinsic
def multiply_tile(
    _typing: Any,
    a: Any,
    a_at: Any,
    b: Any,
    b_at: Any,
    c: Any,
    c_at: Any,
    a_row: Any,
    a_step: Any,
    c_row: Any,
    rows: Any,
    depth: Any,
    resume: Any,
) -> Any:
    """Extend the fma chains of a ROWS x COLUMNS tile of C by `depth` terms, from zero unless `resume`.

    B is packed, COLUMNS floats a term. Rows of A from `rows` on repeat the last real one.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        a_start, b_start, c_start = _starts(context, builder, signature, arguments)
        a_row, a_step, c_row, rows, depth, resume = arguments[6:]
        fused = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(_VECTOR, [_VECTOR] * 3), f"llvm.fma.v{_LANES}f32"
        )
        last = builder.sub(rows, _I64(1))
        clamped = [
            builder.select(builder.icmp_signed("<", _I64(i), rows), _I64(i), last) for i in range(ROWS)
        ]
        a_rows = [_at(builder, a_start, builder.mul(i, a_row)) for i in clamped]
        cells = {
            (i, j): _vector_at(builder, _at(builder, c_start, builder.mul(_I64(i), c_row)), j)
            for i in range(ROWS)
            for j in range(_VECTORS)
        }
        sums = {place: cgutils.alloca_once_value(builder, ir.Constant(_VECTOR, None)) for place in cells}
        with builder.if_then(resume):
            for place, cell in cells.items():
                builder.store(builder.load(cell, align=4), sums[place])
        everywhere = ir.Constant(ir.VectorType(_I32, _LANES), None)
        with cgutils.for_range(builder, depth) as loop:
            term = _at(builder, b_start, builder.mul(loop.index, _I64(COLUMNS)))
            right = [builder.load(_vector_at(builder, term, j), align=4) for j in range(_VECTORS)]
            along = builder.mul(loop.index, a_step)
            for i in range(ROWS):
                scalar = builder.load(_at(builder, a_rows[i], along))
                first = builder.insert_element(ir.Constant(_VECTOR, None), scalar, _I32(0))
                left = builder.shuffle_vector(first, first, everywhere)
                for j in range(_VECTORS):
                    builder.store(builder.call(fused, [left, right[j], builder.load(sums[i, j])]), sums[i, j])
        for place, cell in cells.items():
            builder.store(builder.load(sums[place]), cell, align=4)

    index = types.int64
    return types.void(a, index, b, index, c, index, index, index, index, index, index, types.boolean), emit


@intrinsic
def copy_row(_typing: Any, source: Any, source_at: Any, target: Any, target_at: Any) -> Any:
    """Copy COLUMNS floats."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        origin, destination = _starts(context, builder, signature, arguments)
        for j in range(_VECTORS):
            value = builder.load(_vector_at(builder, origin, j), align=4)
            builder.store(value, _vector_at(builder, destination, j), align=4)

    return types.void(source, types.int64, target, types.int64), emit

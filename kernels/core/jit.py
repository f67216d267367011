"""The language of CPU kernels: Numba, with pointers as in C and the instructions that Python cannot spell."""

import operator
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple, Protocol, Self, TypeVar, cast

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic as numba_intrinsic
from numba.extending import overload, register_jitable

Function = TypeVar("Function", bound=Callable[..., Any])

#: Kernels wrap each constant in this: a bare Python number would widen the arithmetic to float64.
F: Callable[[Any], Any] = np.float32
FLOAT_MAX = np.float32(np.finfo(np.float32).max)
NAN = np.float32("nan")
SCRATCH_BYTES = 1 << 20


class Pointer(Protocol):
    """It can be indexed and moved, and is false where an optional tensor is absent."""

    def __getitem__(self, index: int) -> Any: ...
    def __setitem__(self, index: int, value: Any) -> None: ...
    def __add__(self, elements: int) -> Self: ...
    def __bool__(self) -> bool: ...


class F32(Pointer, Protocol): ...


class I32(Pointer, Protocol): ...


class I64(Pointer, Protocol): ...


class Bytes(Pointer, Protocol):
    """A tensor of any type."""


class Element(NamedTuple):
    dtype: np.dtype[Any]
    c_name: str


#: What each kind of pointer points at.
ELEMENTS: dict[Any, Element] = {
    F32: Element(np.dtype(np.float32), "float"),
    I32: Element(np.dtype(np.int32), "int"),
    I64: Element(np.dtype(np.int64), "i64"),
    Bytes: Element(np.dtype(np.uint8), "unsigned char"),
}


#: An argument for each value of which both twins are compiled anew.
Const = Annotated[int, "constant"]


class Team(NamedTuple):
    """The threads that run a launch together, as one of them sees it."""

    part: int
    parts: int
    #: SCRATCH_BYTES of this thread's own.
    scratch: F32


def inline(function: Function) -> Function:
    """A helper of kernels. There is no fast-math, so LLVM may vectorise but neither fuse nor reorder."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(Function, njit(error_model="numpy", forceinline=True, **options)(function))


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], numba_intrinsic(definition))


@inline
def share(team: Team, count: int) -> range:
    """This thread's stretch of `count` independent items."""
    return range(count * team.part // team.parts, count * (team.part + 1) // team.parts)


def blocks(items: int, each: int) -> int:
    """How many blocks hold the items. Both kernels and the host call it."""
    return -(-items // each)


@intrinsic
def fma(_typing: Any, a: Any, b: Any, c: Any) -> Any:
    """a b + c, rounded once."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.fma(*arguments)

    return (types.float32(a, b, c), emit) if a == b == c == types.float32 else None


@intrinsic
def to_bits(_typing: Any, value: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.IntType(32))

    return (types.int32(value), emit) if value == types.float32 else None


@intrinsic
def from_bits(_typing: Any, bits: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], ir.FloatType())

    return types.float32(types.int32), emit


@intrinsic
def pointer_to(_typing: Any, kind: Any, place: Any) -> Any:
    """A pointer to `kind`, such as np.int64, from another pointer or from an address."""
    result = types.CPointer(kind.instance_type)

    def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        convert = builder.bitcast if isinstance(place, types.CPointer) else builder.inttoptr
        return convert(arguments[1], context.get_value_type(result))

    return result(kind, place), emit


@intrinsic
def address_of(_typing: Any, pointer: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.ptrtoint(arguments[0], ir.IntType(64))

    return types.int64(pointer), emit


@intrinsic
def is_same(_typing: Any, one: Any, other: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.icmp_unsigned("==", *arguments)

    return types.boolean(one, other), emit


@intrinsic
def distance(_typing: Any, start: Any, end: Any) -> Any:
    """The floats from one pointer to another."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        first, last = (builder.ptrtoint(pointer, ir.IntType(64)) for pointer in arguments)
        return builder.ashr(builder.sub(last, first), first.type(2))

    return types.int64(start, end), emit


@intrinsic
def _move(_typing: Any, pointer: Any, elements: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.gep(arguments[0], [arguments[1]])

    return pointer(pointer, types.int64), emit


@intrinsic
def _is_present(_typing: Any, pointer: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return cgutils.is_not_null(builder, arguments[0])

    return types.boolean(pointer), emit


def _pointer_sum(pointer: Any, elements: Any) -> Any:
    fits = isinstance(pointer, types.CPointer) and isinstance(elements, types.Integer)
    return (lambda pointer, elements: _move(pointer, elements)) if fits else None


def _pointer_truth(pointer: Any) -> Any:
    return (lambda pointer: _is_present(pointer)) if isinstance(pointer, types.CPointer) else None


_NAKED = {"forceinline": True, "_nrt": False}
overload(operator.add, jit_options=_NAKED, strict=False)(_pointer_sum)
register_jitable(error_model="numpy", **_NAKED)(blocks)
overload(bool, jit_options=_NAKED, strict=False)(_pointer_truth)

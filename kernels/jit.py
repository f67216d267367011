"""How CPU kernels are compiled, and the few instructions that Python cannot spell."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic as numba_intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

#: Kernels wrap each constant in this: a bare Python number would widen the arithmetic to float64.
F: Callable[[Any], Any] = np.float32
FLOAT_MAX = np.float32(np.finfo(np.float32).max)


def kernel(function: Function) -> Function:
    """Compile without fast-math, so that LLVM may vectorise but neither fuse nor reorder."""
    return cast(Function, njit(cache=True, nogil=True, error_model="numpy")(function))


def inline(function: Function) -> Function:
    """A helper of kernels, which LLVM inlines so that their loops stay vectorisable."""
    return cast(Function, njit(error_model="numpy", forceinline=True)(function))


def intrinsic(definition: Callable[..., Any]) -> Callable[..., Any]:
    return cast(Callable[..., Any], numba_intrinsic(definition))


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

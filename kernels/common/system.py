"""Atomic words and calls into the C library, for CPU code that works with other threads or processes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from mesh.kernels.core.jit import I64, inline, intrinsic

_CLOCK_MONOTONIC = 1


@intrinsic
def load_acquire(_typing: Any, word: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.load_atomic(arguments[0], "acquire", 8, typ=ir.IntType(64))

    return types.int64(word), emit


@intrinsic
def store_release(_typing: Any, word: Any, value: Any) -> Any:
    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        builder.store_atomic(arguments[1], arguments[0], "release", 8)

    return types.void(word, types.int64), emit


@intrinsic
def increment(_typing: Any, word: Any) -> Any:
    """Add one, with both acquire and release order, and return the value before."""

    def emit(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.atomic_rmw("add", arguments[0], ir.IntType(64)(1), "acq_rel")

    return types.int64(word), emit


def _c_library(name: str) -> Callable[..., Any]:
    """A function that returns an int, and takes its ints and pointers as one tuple."""

    def call(_typing: Any, arguments: Any) -> Any:
        def emit(_context: Any, builder: Any, _signature: Any, packed: Any) -> Any:
            values = cgutils.unpack_tuple(builder, packed[0])
            kind = ir.FunctionType(ir.IntType(32), [value.type for value in values])
            return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), values)

        return types.int32(arguments), emit

    return intrinsic(call)


@intrinsic
def call_address(_typing: Any, address: Any, arguments: Any) -> Any:
    """The same, for the function at an address. Its pointers may be given as int64."""

    def emit(_context: Any, builder: Any, _signature: Any, packed: Any) -> Any:
        values = cgutils.unpack_tuple(builder, packed[1])
        kind = ir.FunctionType(ir.IntType(32), [value.type for value in values])
        return builder.call(builder.inttoptr(packed[0], kind.as_pointer()), values)

    return types.int32(types.int64, arguments), emit


sched_yield = _c_library("sched_yield")
_clock_gettime = _c_library("clock_gettime")
sem_init = _c_library("sem_init")
sem_post = _c_library("sem_post")
sem_wait = _c_library("sem_wait")
sem_trywait = _c_library("sem_trywait")


@inline
def now_ns(clock: I64) -> int:
    """The monotonic time. `clock` is room for two words."""
    _clock_gettime((np.int32(_CLOCK_MONOTONIC), clock))
    return int(clock[0] * 1_000_000_000 + clock[1])

"""Compile CPU kernels into C functions that all have one signature, and cache them."""

import hashlib
import inspect
import re
import types as python
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from llvmlite import ir
from numba import from_dtype, types
from numba.core.ccallback import CFunc

from mesh.kernels import source_files
from mesh.kernels.core.jit import ELEMENTS, F32, I64, Const, Team, inline, intrinsic
from mesh.kernels.core.manifest import Kernel
from mesh.kernels.cpu.cache import open_cache

_TYPES: dict[Any, Any] = {
    **{kind: types.CPointer(from_dtype(element.dtype)) for kind, element in ELEMENTS.items()},
    int: types.int64,
    Const: types.int64,
    float: types.float32,
}
#: A table with a 64-bit word for each argument, then the three fields of a Team.
ENTRY = types.void(_TYPES[I64], types.int64, types.int64, _TYPES[F32])

# Each kernel's copy of `_entry` has its own values for these two.
_body: Any = None
_unpack: Any = None


def _entry(table: I64, part: int, parts: int, scratch: F32) -> None:
    _body(Team(part, parts, scratch), *_unpack(table))


@cache
def entry_of(kernel: Kernel, constants: tuple[int, ...]) -> Any:
    names = {"_body": _body_of(kernel), "_unpack": _unpacker(kernel, constants)}
    return c_function(_entry, ENTRY, f"{kernel.name}{constants}", names)


@cache
def _body_of(kernel: Kernel) -> Any:
    """A kernel's variants share it: their constants are folded in only once it is inlined."""
    return inline(kernel.function)


@cache
def c_callable(function: Callable[..., int]) -> Any:
    """A C function with the arguments that `function` declares, for `call_address`."""
    kinds = [parameter.annotation for parameter in inspect.signature(function).parameters.values()]
    return c_function(function, types.int32(*(_TYPES[kind] for kind in kinds)))


def c_function(
    function: Callable[..., Any], signature: Any, name: str = "", names: Mapping[str, object] | None = None
) -> Any:
    """Compile a copy of `function` that sees `names` among its globals."""
    copy = python.FunctionType(function.__code__, {**function.__globals__, **(names or {})})
    # Numba's cache goes by this name, and would not notice a change to a helper in another file.
    copy.__qualname__ = re.sub(r"\W+", "_", f"{name or function.__name__} {_sources_digest()}")
    # These are the steps of `numba.cfunc`, which has no argument for another cache.
    options = {"error_model": "numpy", "_nrt": False}
    compiled = CFunc(copy, (signature.args, signature.return_type), locals={}, options=options)
    with open_cache(copy) as compiled._cache:
        compiled.compile()
    return compiled


@cache
def _sources_digest() -> str:
    sources = [path.read_bytes() for path in source_files("*.py")]
    return hashlib.sha256(b"\0".join(sources)).hexdigest()[:12]


def _unpacker(kernel: Kernel, constants: tuple[int, ...]) -> Any:
    kinds = list(kernel.parameters.values())
    result = types.Tuple([_TYPES[kind] for kind in kinds])

    def unpack(_typing: Any, table: Any) -> Any:
        def emit(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
            values, fixed = [], iter(constants)
            for place, kind in enumerate(kinds):
                wanted = context.get_value_type(_TYPES[kind])
                word = builder.gep(arguments[0], [ir.IntType(64)(place)])
                loaded = builder.load(builder.bitcast(word, wanted.as_pointer()))
                values.append(wanted(next(fixed)) if kind is Const else loaded)
            return context.make_tuple(builder, result, values)

        return result(table), emit

    return intrinsic(unpack)

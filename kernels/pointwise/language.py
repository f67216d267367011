"""The Python in which formulas are written. Numba compiles it as it is, and `cuda_source` translates it.

It has assignments, conditional expressions, arithmetic and calls. As in C, a bare constant is float64, and
widens what it meets. There are no integers, since the two languages would promote them differently.
"""

import ast
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
from llvmlite import ir
from numba import types

from mesh.kernels.common import elementary
from mesh.kernels.core.jit import F, Function, inline, intrinsic

#: The types of arguments: float32 and float64.
Single = Annotated[Any, "float"]
Double = Annotated[Any, "double"]
D: Callable[[Any], Any] = np.float64
INFINITY, NAN = F("inf"), F("nan")

# Adding 2^52 leaves a small whole number in the low bits.
_SHIFTER = 2.0**52 + 1023

#: Every formula, in the order of their numbers.
FORMULAS: list[Any] = []


def formula(function: Function) -> Function:
    """A helper that `pointwise` can run. Its arguments are Single, and its result is rounded to that."""
    FORMULAS.append(compiled := inline(function))
    return compiled


@intrinsic
def polynomial(_typing: Any, x: Any, coefficients: Any) -> Any:
    """Horner's rule in float64, unfused. The highest power comes first."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        total = builder.extract_value(values[1], 0)
        for place in range(1, len(coefficients)):
            total = builder.fadd(builder.fmul(total, values[0]), builder.extract_value(values[1], place))
        return total

    return types.float64(types.float64, coefficients), emit


@intrinsic
def power_of_two(_typing: Any, n: Any) -> Any:
    """2^n, for a whole n from -1022 to 1023."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        bits = builder.bitcast(builder.fadd(values[0], ir.DoubleType()(_SHIFTER)), ir.IntType(64))
        return builder.bitcast(builder.shl(bits, bits.type(52)), ir.DoubleType())

    return types.float64(types.float64), emit


@intrinsic
def exponent(_typing: Any, x: Any) -> Any:
    """The floor of log2 x, for a positive and normal x."""

    def emit(_context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        bits = builder.bitcast(values[0], ir.IntType(64))
        shifted = builder.or_(builder.lshr(bits, bits.type(52)), bits.type(0x433 << 52))
        return builder.fsub(builder.bitcast(shifted, ir.DoubleType()), ir.DoubleType()(_SHIFTER))

    return types.float64(types.float64), emit


@inline
def distribution(x: Any) -> Any:
    return elementary.normal(x)[0]


@inline
def density(x: Any) -> Any:
    return elementary.normal(x)[1]


_BUILT_IN: dict[Any, str] = {
    F: "float({})",
    D: "double({})",
    abs: "fabs({})",
    **{
        function: function.__name__ + "({})"
        for function in (np.sqrt, np.floor, np.rint, np.fmod, np.copysign)
    },
    **{getattr(elementary, name): f"exact_{name}({{}})" for name in ("exp", "log", "tanh")},
    elementary.logistic: "logistic({})",
    distribution: "normal({}).distribution",
    density: "normal({}).density",
    power_of_two: f"__longlong_as_double(u64(__double_as_longlong({{}} + {_SHIFTER})) << 52)",
    exponent: f"(__longlong_as_double(u64(__double_as_longlong({{}})) >> 52 | 0x433ull << 52) - {_SHIFTER})",
}
_OPERATORS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.USub: "-",
    ast.And: "&&",
    ast.Or: "||",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}


def cuda_source(compiled: Any) -> str:
    """The formula and the helpers that it calls. It is named `formula`."""
    helpers: dict[Any, str] = {}
    own = _Translation(compiled.py_func, helpers).function("formula")
    return '#include "elementary.cuh"\n' + "".join([*helpers.values(), own])


class _Translation:
    def __init__(self, function: Callable[..., Any], helpers: dict[Any, str]) -> None:
        self._function, self._helpers = function, helpers
        self._parameters = inspect.signature(function).parameters
        self._locals = {name: f"{name}_" for name in self._parameters}

    def function(self, name: str) -> str:
        kinds = (f"{p.annotation.__metadata__[0]} {p.name}_" for p in self._parameters.values())
        lines = [f"__device__ inline auto {name}({', '.join(kinds)}) {{"]
        (definition,) = ast.parse(inspect.getsource(self._function)).body
        assert isinstance(definition, ast.FunctionDef)
        for statement in definition.body[bool(self._function.__doc__) :]:
            match statement:
                case ast.Assign([ast.Name(target)], value):
                    # Each assignment makes a variable, since its type may be another.
                    lines.append(f"  auto {target}_{len(lines)} = {self._text(value)};")
                    self._locals[target] = f"{target}_{len(lines) - 1}"
                case ast.Return(ast.expr() as value):
                    lines.append(f"  return {self._text(value)};")
                case _:
                    raise self._refusal(statement)
        return "\n".join([*lines, "}\n"])

    def _text(self, node: ast.expr) -> str:
        match node:
            case ast.Name(name) if name in self._locals:
                return self._locals[name]
            case ast.Name() | ast.Constant() if isinstance(value := self._value(node), float | np.float32):
                return _literal(value)
            case ast.UnaryOp(operator, operand):
                return f"({_OPERATORS[type(operator)]}{self._text(operand)})"
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return self._joined(operator, [left, right])
            case ast.BoolOp(operator, operands):
                return self._joined(operator, operands)
            case ast.IfExp(test, one, other):
                return f"({self._text(test)} ? {self._text(one)} : {self._text(other)})"
            case ast.Call(function, arguments, []):
                return self._call(self._value(function), arguments)
        raise self._refusal(node)

    def _joined(self, operator: ast.AST, operands: Sequence[ast.expr]) -> str:
        return "(" + f" {_OPERATORS[type(operator)]} ".join(map(self._text, operands)) + ")"

    def _call(self, function: Any, arguments: Sequence[ast.expr]) -> str:
        if function is polynomial:
            x, (text, *others) = self._text(arguments[0]), map(_literal, self._value(arguments[1]))
            for coefficient in others:
                text = f"({text} * {x} + {coefficient})"
            return text
        listed = ", ".join(map(self._text, arguments))
        if function in _BUILT_IN:
            return _BUILT_IN[function].format(listed)
        name = f"helper_{function.__name__.lstrip('_')}"
        if function not in self._helpers:
            self._helpers[function] = _Translation(function.py_func, self._helpers).function(name)
        return f"{name}({listed})"

    def _value(self, node: ast.expr) -> Any:
        return eval(ast.unparse(node), self._function.__globals__)

    def _refusal(self, node: ast.AST) -> SyntaxError:
        return SyntaxError(f"{self._function.__name__}: a formula cannot hold `{ast.unparse(node)}`")


def _literal(value: Any) -> str:
    if not np.isfinite(value):
        return "infinity()" if value > 0 else "not_a_number()"
    return f"({float(value).hex()}{'f' * isinstance(value, np.float32)})"

"""Run a formula for each element. The CPU calls one small loop a formula, so the rest is compiled once."""

import inspect
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numba.core import cgutils

from mesh.kernels.common.system import call_address
from mesh.kernels.core.jit import F32, I64, Team, address_of, blocks, inline, intrinsic, pointer_to, share
from mesh.kernels.core.manifest import Launch, kernel, strided_extent
from mesh.kernels.core.tensor import Tensor, merge_axes
from mesh.kernels.cpu.compiler import c_function
from mesh.kernels.pointwise import functions, layers
from mesh.kernels.pointwise.language import FORMULAS, cuda_source

__all__ = ["AXES", "functions", "layers", "merged_axes", "pointwise"]

AXES, _OPERANDS = 4, "abcdef"
# The elements that a loop takes at a time. An operand that is not dense is first copied to scratch space.
_TILE = 1024


class Choice(NamedTuple):
    formula: int
    arity: int


_CHOICES = {
    each: Choice(n, len(inspect.signature(each.py_func).parameters)) for n, each in enumerate(FORMULAS)
}


def pointwise(formula: Any, out: Tensor, *operands: Tensor | float) -> Launch:
    """Tensors have out's shape, and at most AXES `merged_axes`. `out` may be one of them."""
    choice, spare = _CHOICES[formula], len(_OPERANDS) - len(operands)
    assert choice.arity == len(operands)
    tensors = [each if isinstance(each, Tensor) else None for each in operands] + [None] * spare
    values = [0.0 if isinstance(each, Tensor) else each for each in operands] + [0.0] * spare
    assert all(each.shape == out.shape for each in tensors if each)
    axes = merged_axes(
        out.shape, [each.strides if each else (0,) * len(out.shape) for each in (out, *tensors)]
    )
    columns = zip(*[(1, *[0] * (1 + len(tensors)))] * (AXES - len(axes)), *axes, strict=True)
    loop = _loop_of(formula).address if out.memory.device == "cpu" else 0
    numbers = (number for column in columns for number in column)
    return _apply(loop, choice.arity, out, *tensors, *values, *numbers, tuning=choice)


def merged_axes(shape: tuple[int, ...], strides: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """In the order in which the first tensor is stored."""
    return merge_axes(sorted(zip(shape, *strides, strict=True), key=lambda axis: -axis[1]))


# Each formula's copy of `_loop` has its own values for these two.
_formula: Any = None
_arity = 0


def _loop(count: int, out: F32, a: F32, b: F32, c: F32, d: F32, e: F32, f: F32) -> int:
    for j in range(count):
        out[j] = _formula(*_elements_at((a, b, c, d, e, f)[:_arity], j))
    return 0


@intrinsic
def _elements_at(_typing: Any, pointers: Any, place: Any) -> Any:
    result = types.UniTuple(types.float32, len(pointers))

    def emit(context: Any, builder: Any, _signature: Any, values: Any) -> Any:
        starts = cgutils.unpack_tuple(builder, values[0])
        return context.make_tuple(
            builder, result, [builder.load(builder.gep(at, values[1:])) for at in starts]
        )

    return result(pointers, types.int64), emit


@cache
def _loop_of(formula: Any) -> Any:
    signature = types.int32(types.int64, *[types.CPointer(types.float32)] * (1 + len(_OPERANDS)))
    names = {"_formula": formula, "_arity": _CHOICES[formula].arity}
    return c_function(_loop, signature, f"formula {formula.__name__}", names)


@inline
def _fetch(layout: I64, i0: int, i1: int, i2: int, i3: int, count: int, spare: F32) -> Any:
    """`layout` has an operand's address and strides. A number has no address, and lies in `spare` already."""
    start = pointer_to(np.float32, layout[0]) + (i0 * layout[1] + i1 * layout[2] + i2 * layout[3])
    step = layout[4]
    if step == 1:
        return start + i3
    if layout[0] and step:
        for j in range(count):
            spare[j] = start[(i3 + j) * step]
    elif layout[0]:
        value = start[0]
        for j in range(count):
            spare[j] = value
    return spare


@kernel(
    "blocks(n0 * n1 * n2 * blocks(n3, 4))",
    reads={name: strided_extent(name) for name in _OPERANDS},
    writes={"out": strided_extent("out")},
    optional=tuple(_OPERANDS),
    strided=("out", *_OPERANDS),
    in_place=True,
    tunings=list(_CHOICES.values()),
    preamble=lambda choice: cuda_source(FORMULAS[choice.formula]),
)
def _apply(
    team: Team, loop: int, operands: int, out: F32, a: F32, b: F32, c: F32, d: F32, e: F32, f: F32,
    a_value: float, b_value: float, c_value: float, d_value: float, e_value: float, f_value: float,
    n0: int, n1: int, n2: int, n3: int, out0: int, out1: int, out2: int, out3: int,
    a0: int, a1: int, a2: int, a3: int, b0: int, b1: int, b2: int, b3: int,
    c0: int, c1: int, c2: int, c3: int, d0: int, d1: int, d2: int, d3: int,
    e0: int, e1: int, e2: int, e3: int, f0: int, f1: int, f2: int, f3: int,
) -> None:  # fmt: skip
    """An absent tensor stands for its value. `loop` is the address of the CPU's, and the tuning the GPU's."""
    results, layouts = team.scratch + 6 * _TILE, pointer_to(np.int64, team.scratch + 7 * _TILE)
    words = (
        address_of(a), a0, a1, a2, a3, address_of(b), b0, b1, b2, b3, address_of(c), c0, c1, c2, c3,
        address_of(d), d0, d1, d2, d3, address_of(e), e0, e1, e2, e3, address_of(f), f0, f1, f2, f3,
    )  # fmt: skip
    values, starts, is_aliased = (a_value, b_value, c_value, d_value, e_value, f_value), layouts + 30, False
    for place in range(5 * operands):
        layouts[place] = words[place]
    for operand in range(operands):
        is_aliased |= layouts[5 * operand] == address_of(out)
        value = values[operand]
        for j in range(0 if layouts[5 * operand] else min(n3, _TILE)):
            team.scratch[operand * _TILE + j] = value
    # A loop that wrote what it reads would fail its check for overlap, and turn scalar.
    tiles, is_direct = blocks(n3, _TILE), out3 == 1 and not is_aliased
    own = share(team, n0 * n1 * n2 * tiles)
    line, tile = divmod(own.start, tiles)
    i0, i1, i2 = line // n2 // n1, line // n2 % n1, line % n2
    for _ in own:
        i3, count = tile * _TILE, min(_TILE, n3 - tile * _TILE)
        for operand in range(operands):
            spare = team.scratch + operand * _TILE
            starts[operand] = address_of(_fetch(layouts + 5 * operand, i0, i1, i2, i3, count, spare))
        target = out + (i0 * out0 + i1 * out1 + i2 * out2 + i3 * out3)
        given = starts[0], starts[1], starts[2], starts[3], starts[4], starts[5]
        call_address(loop, (count, target if is_direct else results) + given)  # noqa: RUF005
        if out3 != 1:
            for j in range(count):
                target[j * out3] = results[j]
        elif is_aliased:
            for j in range(count):
                target[j] = results[j]
        tile += 1
        if tile == tiles:
            tile, i2 = 0, i2 + 1
        if i2 == n2:
            i2, i1 = 0, i1 + 1
        if i1 == n1:
            i1, i0 = 0, i0 + 1

"""Elementwise operations on strided views of up to four axes."""

from enum import IntEnum
from typing import Any

from mesh.kernels.common.tile import transpose_four
from mesh.kernels.core.jit import F32, Const, F, Team, inline, is_same, share
from mesh.kernels.core.manifest import Launch, kernel, strided_extent
from mesh.kernels.core.tensor import Tensor, merge_axes


class Elementwise(IntEnum):
    """s; a; a + b; (1 - s) a + s b; s a; s a + b. All are unfused."""

    FILL = 0
    COPY = 1
    ADD = 2
    MIX = 3
    SCALE = 4
    SCALE_ADD = 5


def elementwise(
    kind: Elementwise, out: Tensor, a: Tensor | None = None, b: Tensor | None = None, s: float = 0.0
) -> Launch:
    """`out` may be one of the operands."""
    operands = out, a or out, b or out
    assert all(operand.shape == out.shape for operand in operands)
    assert (a is None) == (kind is Elementwise.FILL)
    assert (b is None) == (kind in (Elementwise.FILL, Elementwise.COPY, Elementwise.SCALE))
    axes = merge_axes(zip(out.shape, *(operand.strides for operand in operands), strict=True))
    columns = zip(*[(1, 0, 0, 0)] * (4 - len(axes)), *axes, strict=True)
    return _elementwise(kind, out, a, b, s, *(number for column in columns for number in column))


def copy(source: Tensor, out: Tensor) -> Launch:
    return elementwise(Elementwise.COPY, out, source)


def add(a: Tensor, b: Tensor, out: Tensor) -> Launch:
    return elementwise(Elementwise.ADD, out, a, b)


@inline
def _result(kind: int, a: F32, a_at: int, b: F32, b_at: int, s: Any) -> Any:
    if kind == Elementwise.FILL:
        return s
    if kind == Elementwise.COPY:
        return a[a_at]
    if kind == Elementwise.ADD:
        return a[a_at] + b[b_at]
    if kind == Elementwise.MIX:
        return (F(1) - s) * a[a_at] + s * b[b_at]
    return s * a[a_at] if kind == Elementwise.SCALE else s * a[a_at] + b[b_at]


@inline
def _transpose(
    source: F32, source_stride: int, target: F32, target_stride: int, rows: int, columns: int
) -> None:
    """In squares of four. The last ones overlap their neighbours."""
    for top in range(0, rows, 4):
        for left in range(0, columns, 4):
            i, j = min(top, rows - 4), min(left, columns - 4)
            transpose_four(
                source + j * source_stride + i, source_stride, target + i * target_stride + j, target_stride
            )


@kernel(
    "blocks(n0 * n1 * n2 * blocks(n3, 4))",
    reads={"a": strided_extent("a"), "b": strided_extent("b")},
    writes={"out": strided_extent("out")},
    optional=("a", "b"),
    strided=("out", "a", "b"),
    in_place=True,
    constants={"kind": list(Elementwise)},
    listed_as="boxes.blend",
)
def _elementwise(
    team: Team, kind: Const, out: F32, a: F32, b: F32, s: float, n0: int, n1: int, n2: int, n3: int,
    out0: int, out1: int, out2: int, out3: int, a0: int, a1: int, a2: int, a3: int,
    b0: int, b1: int, b2: int, b3: int,
) -> None:  # fmt: skip
    is_transpose = kind == Elementwise.COPY and out3 == a2 == 1 and not is_same(out, a)
    if is_transpose and min(n2, n3) >= 4 and n0 * n1 >= team.parts:
        for matrix in share(team, n0 * n1):
            i0, i1 = matrix // n1, matrix % n1
            _transpose(a + i0 * a0 + i1 * a1, a3, out + i0 * out0 + i1 * out1, out2, n2, n3)
        return
    lines, along = share(team, n0 * n1 * n2), range(n3)
    if n0 * n1 * n2 == 1:
        lines, along = range(1), share(team, n3)
    for line in lines:
        i0, i1, i2 = line // n2 // n1, line // n2 % n1, line % n2
        z = out + i0 * out0 + i1 * out1 + i2 * out2
        x, y = a + i0 * a0 + i1 * a1 + i2 * a2, b + i0 * b0 + i1 * b1 + i2 * b2
        if out3 != 1 or a3 != 1 or b3 != 1:
            for j in along:
                z[j * out3] = _result(kind, x, j * a3, y, j * b3, s)
        elif is_same(z, x):
            # Said with one pointer, so that the loop's check for overlap does not turn it scalar.
            for j in along:
                z[j] = _result(kind, z, j, y, j, s)
        else:
            for j in along:
                z[j] = _result(kind, x, j, y, j, s)

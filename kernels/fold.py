"""Sums in a fixed order.

The fixed tree adds neighbours in pairs, carries an odd one up, and repeats. A row's sum puts element j
into slot j mod 1024, each slot starting from zero, and adds the slots by the fixed tree.
"""

from typing import Any

import numpy as np

from mesh.kernels.jit import F, inline, kernel
from mesh.kernels.tensor import Tensor
from mesh.kernels.tier import Floats, Launch, blocks_for

SLOTS = 1024


def fold(parts: Tensor, out: Tensor) -> Launch:
    """out = the rows of `parts` added by the fixed tree, which overwrites them."""
    count, width = parts.shape
    assert parts.is_dense and out.shape == (width,)
    return Launch(_fold, "fold:fold", (parts, out, count, width), (blocks_for(width),))


def add(left: Tensor, right: Tensor, out: Tensor) -> Launch:
    """`out` may be one of the two."""
    assert left.size == right.size == out.size
    return Launch(_add, "fold:add", (left, right, out, out.size), (blocks_for(out.size),))


def row_sums(x: Tensor, out: Tensor) -> Launch:
    rows, length = x.shape
    assert x.is_dense and out.shape[0] == out.size == rows
    return Launch(_row_sums, "fold:row_sums", (x, out, rows, length, out.strides[0]), (rows,))


@inline
def fold_in_place(parts: Floats, count: int, width: int, roots: int) -> int:
    """Add by the fixed tree until at most `roots` rows are left. Return the distance between them."""
    gap = 1
    while gap * roots < count:
        for first in range(0, count - gap, 2 * gap):
            left, right = parts[first * width :], parts[(first + gap) * width :]
            for i in range(width):
                left[i] += right[i]
        gap *= 2
    return gap


@inline
def row_sum(row: Floats, slots: Floats) -> Any:
    """`slots` is scratch space of SLOTS floats."""
    count = min(len(row), SLOTS)
    for j in range(count):
        slots[j] = F(0) + row[j]
    for start in range(SLOTS, len(row), SLOTS):
        rest = row[start : start + SLOTS]
        for j in range(len(rest)):
            slots[j] += rest[j]
    while count > 1:
        for j in range(count // 2):
            slots[j] = slots[2 * j] + slots[2 * j + 1]
        if count % 2:
            slots[count // 2] = slots[count - 1]
        count = (count + 1) // 2
    return slots[0]


@kernel
def _fold(parts: Floats, out: Floats, count: int, width: int) -> None:
    if count == 1:
        for i in range(width):
            out[i] = parts[i]
        return
    right = parts[fold_in_place(parts, count, width, 2) * width :]
    for i in range(width):
        out[i] = parts[i] + right[i]


@kernel
def _add(left: Floats, right: Floats, out: Floats, size: int) -> None:
    for i in range(size):
        out[i] = left[i] + right[i]


@kernel
def _row_sums(x: Floats, out: Floats, rows: int, length: int, stride: int) -> None:
    slots = np.empty(SLOTS, np.float32)
    for row in range(rows):
        out[row * stride] = row_sum(x[row * length : (row + 1) * length], slots)

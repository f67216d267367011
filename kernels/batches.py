"""Gather a batch from a data set that stays on the device.

A cursor of int64 says what to gather. Rows from its VALID on are padding, and become zeros.
"""

import numpy as np

from mesh.kernels.counter import shuffled
from mesh.kernels.jit import F, kernel
from mesh.kernels.tensor import Tensor
from mesh.kernels.tier import Array, Floats, Launch, Longs

#: The cursor: the epoch's shuffle key, the first row's place in the epoch, and the rows that are real.
KEY, START, VALID = range(3)


def gather_inputs(data: Tensor, shift: Tensor, scale: Tensor, cursor: Tensor, out: Tensor) -> Launch:
    """out = (x - shift) scale, with one shift and scale for each feature. x is uint8 or float32."""
    examples, features = data.shape
    rows = out.shape[0]
    assert shift.size == scale.size == features and out.size == rows * features
    arguments = (data, shift, scale, cursor, out, examples, rows, features)
    return Launch(_gather_inputs, f"batches:gather_{data.dtype.name}", arguments, (rows,))


def gather_targets(data: Tensor, cursor: Tensor, out: Tensor) -> Launch:
    """Copy rows of int32 or float32."""
    examples, width = data.shape
    rows = out.shape[0]
    assert data.dtype == out.dtype and data.dtype.itemsize == 4 and out.size == rows * width
    return Launch(
        _gather_targets, "batches:gather_words", (data, cursor, out, examples, rows, width), (rows,)
    )


@kernel
def _gather_inputs(
    data: Array,
    shift: Floats,
    scale: Floats,
    cursor: Longs,
    out: Floats,
    examples: int,
    rows: int,
    width: int,
) -> None:
    for row in range(rows):
        target = out[row * width : (row + 1) * width]
        if row < cursor[VALID]:
            source = data[shuffled(int(cursor[KEY]), cursor[START] + row, examples) * width :]
            for j in range(width):
                target[j] = (np.float32(source[j]) - shift[j]) * scale[j]
        else:
            target[:] = F(0)


@kernel
def _gather_targets(data: Array, cursor: Longs, out: Array, examples: int, rows: int, width: int) -> None:
    for row in range(rows):
        target = out[row * width : (row + 1) * width]
        if row < cursor[VALID]:
            source = data[shuffled(int(cursor[KEY]), cursor[START] + row, examples) * width :]
            for j in range(width):
                target[j] = source[j]
        else:
            target[:] = 0

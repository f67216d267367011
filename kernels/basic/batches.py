"""Gather a batch from a data set that stays on the device.

A cursor of int64 says what to gather. Examples from its VALID on are padding, and become zeros.
"""

from typing import Any

import numpy as np

from mesh.kernels.common.counter import shuffled
from mesh.kernels.core.jit import F32, I32, I64, Bytes, Const, F, Team, inline, pointer_to, share
from mesh.kernels.core.manifest import Launch, kernel
from mesh.kernels.core.tensor import FLOAT, Tensor

#: The epoch's shuffle key, the first example's place in the epoch, the real examples, the step's noise key.
KEY, START, VALID, NOISE = range(4)
CURSOR_WORDS = 4
#: The types that a data set may have.
SOURCES = tuple(map(np.dtype, (np.float32, np.uint8, np.uint16, np.int32, np.int64)))

_DATA_EXTENT = f"((examples - 1) * stride + width) * {tuple(dtype.itemsize for dtype in SOURCES)}[source]"
_GATHERING = {"strided": ("data",), "writes": {"out": "rows * width"}, "constants": {"source": range(5)}}


def gather(
    data: Tensor, cursor: Tensor, out: Tensor, shift: Tensor | None = None, scale: Tensor | None = None
) -> Launch:
    """Rows of `data`, which may overlap, as int32, or as float32 and then (x - shift) scale by feature."""
    examples, width = data.shape
    assert width == 1 or data.strides[1] == 1
    source, sizes = SOURCES.index(data.dtype), (examples, data.strides[0], out.shape[0], width)
    if out.dtype == FLOAT:
        return _gather_floats(source, data, cursor, shift, scale, out, *sizes)
    return _gather_labels(source, data, cursor, out, *sizes)


def weigh(x: Tensor, cursor: Tensor, examples: int, out: Tensor) -> Launch:
    """Each shard's row of x, times the number of its `examples` that are real."""
    shards, width = x.shape
    return _weigh(x, cursor, out, shards, examples, width, x.strides[0])


def next_order(script: Tensor, order: Tensor) -> Launch:
    """Copy the next step's arguments to `order`. script[0] counts the calls, and the steps follow."""
    return _next_order(script, order, (script.size - 1) // order.size, order.size)


@inline
def real_examples(cursor: I64, shard: int, examples: int) -> Any:
    return min(max(cursor[VALID] - shard * examples, 0), examples)


@inline
def _element(source: int, data: Bytes, at: int) -> Any:
    if source == 0:
        return pointer_to(np.float32, data)[at]
    if source == 1:
        return F(data[at])
    if source == 2:
        return F(pointer_to(np.uint16, data)[at])
    return F(pointer_to(np.int32, data)[at]) if source == 3 else F(pointer_to(np.int64, data)[at])


@kernel(
    "rows",
    reads={"data": _DATA_EXTENT, "cursor": "4", "shift": "width", "scale": "width"},
    optional=("shift", "scale"),
    **_GATHERING,
)
def _gather_floats(
    team: Team, source: Const, data: Bytes, cursor: I64, shift: F32, scale: F32, out: F32,
    examples: int, stride: int, rows: int, width: int,
) -> None:  # fmt: skip
    for row in share(team, rows):
        target = out + row * width
        if row >= cursor[VALID]:
            for j in range(width):
                target[j] = F(0)
            continue
        at = shuffled(cursor[KEY], cursor[START] + row, examples) * stride
        if shift:
            for j in range(width):
                target[j] = (_element(source, data, at + j) - shift[j]) * scale[j]
        else:
            for j in range(width):
                target[j] = _element(source, data, at + j)


@kernel("rows", reads={"data": _DATA_EXTENT, "cursor": "4"}, **_GATHERING)
def _gather_labels(
    team: Team, source: Const, data: Bytes, cursor: I64, out: I32,
    examples: int, stride: int, rows: int, width: int,
) -> None:  # fmt: skip
    """Labels pass through float32, so they must lie below 2^24."""
    for row in share(team, rows):
        is_real = row < cursor[VALID]
        at = shuffled(cursor[KEY], cursor[START] + row, examples) * stride if is_real else 0
        for j in range(width):
            out[row * width + j] = np.int32(_element(source, data, at + j)) if is_real else 0


@kernel(
    "blocks(shards * width)",
    reads={"x": "(shards - 1) * stride + width", "cursor": "4"},
    writes={"out": "shards * width"},
    strided=("x",),
)
def _weigh(
    team: Team, x: F32, cursor: I64, out: F32, shards: int, examples: int, width: int, stride: int
) -> None:
    for shard in share(team, shards):
        for j in range(width):
            out[shard * width + j] = x[shard * stride + j] * F(real_examples(cursor, shard, examples))


@kernel("1", block="32", writes={"script": "1 + orders * words", "order": "words"})
def _next_order(team: Team, script: I64, order: I64, orders: int, words: int) -> None:
    if team.part == 0:
        for j in range(words):
            order[j] = script[1 + script[0] % orders * words + j]
        script[0] += 1


@kernel("1", block="1", reads={"cursor": "4"}, writes={"out": "4"})
def skip_rows(team: Team, cursor: I64, out: I64, each: int, skipped: int) -> None:
    """A cursor that counts the real rows after the first few, where an example has `each` of them."""
    for word in range(0 if team.part else CURSOR_WORDS):
        out[word] = max(0, cursor[word] * each - skipped) if word == VALID else cursor[word]
